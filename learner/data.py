"""All the transitions that a batch update works on."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from qfleet.common.messages import Samples
from qfleet.learner.batch import Batch, empty_batch
from qfleet.learner.decode import Decoder


class Data(Protocol):
    @property
    def size(self) -> int: ...

    def batch(self, rows: np.ndarray) -> Batch:
        """On the CPU, and the caller's to keep."""


class Decoded(NamedTuple):
    whole: Batch

    @property
    def size(self) -> int:
        return len(self.whole.actions)

    def batch(self, rows: np.ndarray) -> Batch:
        return Batch(*(torch.from_numpy(column.numpy()[rows]) for column in self.whole))


class Stored(NamedTuple):
    """Transitions as the replay holds them, decoded when they are asked for."""

    samples: Samples
    decoder: Decoder

    @property
    def size(self) -> int:
        return len(self.samples)

    def batch(self, rows: np.ndarray) -> Batch:
        batch = empty_batch(self.decoder.task, len(rows))
        self.decoder(self.samples[rows], batch)
        return batch
