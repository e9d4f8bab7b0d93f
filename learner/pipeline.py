"""From compressed samples to updates: the interface, and the way that suits a CPU."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from qfleet.common.config import LearnerConfig
from qfleet.common.messages import Samples
from qfleet.common.task import Task
from qfleet.learner.batch import Batch, empty_batch
from qfleet.learner.decode import Decoder
from qfleet.learner.prefetch import Prefetcher
from qfleet.learner.update import DqnUpdate

BUFFERS = 6


class Result(NamedTuple):
    """What one update found."""

    number: int  # from 1
    ids: np.ndarray
    figures: np.ndarray  # [1 to 3, batch]: losses, then TD errors and Q-values if the loss gives them


class Pipeline(Protocol):
    @property
    def prefetcher(self) -> Prefetcher: ...

    def train(self) -> None:
        """Begin an update on the prefetcher's next batch."""

    def results(self, wait: bool = False) -> list[Result]:
        """The updates that have finished since the last call, in order."""


@dataclass
class _Buffer:
    batch: Batch
    target_values: torch.Tensor | None = None


class CpuPipeline:
    """With `threaded`, a helper decodes images. If the update has only one core, helpers also run the target
    network and train dense layers, on whatever time the actors leave. The updates are the same either way."""

    def __init__(self, config: LearnerConfig, task: Task, decoder: Decoder, update: DqnUpdate, threaded: bool) -> None:
        self._decoder, self._update = decoder, update
        threaded = threaded and task.images  # vectors decode in less time than a hand-over to a thread takes
        self._targets_ahead = threaded and not config.runs_users_code and config.threads == 1
        if self._targets_ahead:
            update.train_dense_layers_aside()
        buffers = [_Buffer(empty_batch(task, config.batch_size)) for _ in range(BUFFERS if threaded else 1)]
        self.prefetcher = Prefetcher(self._prepare, buffers, config.batch_size, helpers=int(threaded))
        self._results: list[Result] = []

    def _prepare(self, samples: Samples, number: int, buffer: _Buffer) -> None:
        self._decoder(samples, buffer.batch, number)
        # The target network cannot change before this batch is trained on, if it is already the one for this batch.
        ahead = self._targets_ahead and self._update.keeps_target_until(number)
        buffer.target_values = self._update.target_values(buffer.batch.next_observations) if ahead else None

    def train(self) -> None:
        samples, buffer = self.prefetcher.take()
        figures = self._update.gradient_step(buffer.batch, buffer.target_values)
        self._update.count()
        self.prefetcher.release(buffer)
        self._results.append(Result(self._update.updates, samples.ids, figures.numpy()))

    def results(self, wait: bool = False) -> list[Result]:
        results, self._results = self._results, []
        return results
