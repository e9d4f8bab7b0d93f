"""Keeps decoded batches ready for the update."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from qfleet.common.messages import Samples
from qfleet.learner.batch import Batch
from qfleet.learner.decode import Decoder

BUFFERS = 3


class Prefetcher:
    """Decodes into a few reused buffers: ahead of time on a thread of its own, or else on demand."""

    def __init__(self, decoder: Decoder, buffers: list[Batch], threaded: bool) -> None:
        self._decoder, self._free = decoder, deque(buffers)
        self._batch_size = len(buffers[0].actions)
        self._thread = ThreadPoolExecutor(1, "qfleet-decode") if threaded else None
        self._compressed: deque[Samples] = deque()
        self._decoding: deque[tuple[Future[Batch], np.ndarray]] = deque()
        self._lent: list[Batch] = []

    def __len__(self) -> int:
        """Batches in hand, decoded or not."""
        return len(self._compressed) + len(self._decoding)

    def add(self, samples: Samples) -> None:
        """Take a whole number of batches."""
        size = self._batch_size
        self._compressed.extend(samples[start : start + size] for start in range(0, len(samples), size))
        self._decode_ahead()

    def take(self) -> tuple[Batch, np.ndarray]:
        """The next batch, valid until the next call, and the ids of its samples."""
        if self._thread is None:
            samples = self._compressed.popleft()
            return self._decoder(samples, self._free[0]), samples.ids
        self._free.extend(self._lent)
        self._decode_ahead()
        decoded, ids = self._decoding.popleft()
        self._lent = [decoded.result()]
        return self._lent[0], ids

    def _decode_ahead(self) -> None:
        while self._thread and self._free and self._compressed:
            samples = self._compressed.popleft()
            self._decoding.append((self._thread.submit(self._decoder, samples, self._free.popleft()), samples.ids))

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
