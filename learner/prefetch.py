"""Prepares batches ahead of the update, on helper threads, in a few reused buffers."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from qfleet.common.hardware import never_preempt
from qfleet.common.messages import Samples

Buffer = TypeVar("Buffer")


def helper_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "qfleet-helper", initializer=never_preempt)


class _Job(NamedTuple, Generic[Buffer]):
    samples: Samples
    number: int
    buffer: Buffer
    future: Future[None] | None


class Prefetcher(Generic[Buffer]):
    """Calls `prepare(samples, number, buffer)` for each batch. Batches are numbered from 0, and come out in order.

    The caller prepares any batch that no helper has begun, so the work goes to whichever core has time for it.
    """

    def __init__(
        self, prepare: Callable[[Samples, int, Buffer], None], buffers: list[Buffer], batch_size: int, helpers: int
    ) -> None:
        self._prepare, self._free, self._batch_size = prepare, deque(buffers), batch_size
        self._helpers = helper_threads(helpers) if helpers else None
        self._waiting: deque[Samples] = deque()
        self._jobs: deque[_Job[Buffer]] = deque()
        self._begun = 0

    def __len__(self) -> int:
        """Batches in hand, prepared or not."""
        return len(self._waiting) + len(self._jobs)

    def add(self, samples: Samples) -> None:
        """Take a whole number of batches."""
        size = self._batch_size
        self._waiting.extend(samples[start : start + size] for start in range(0, len(samples), size))
        self._begin()

    def take(self) -> tuple[Samples, Buffer]:
        """The next batch. Its buffer is the caller's until `release`, and one must be left free."""
        job = self._jobs.popleft()
        if job.future is None or job.future.cancel():
            self._prepare(job.samples, job.number, job.buffer)
        else:
            if not job.future.done():
                self._help()
            job.future.result()
        return job.samples, job.buffer

    def _help(self) -> None:
        """Prepare a later batch, rather than wait idle for a helper."""
        for index, job in enumerate(self._jobs):
            if job.future and job.future.cancel():
                self._prepare(job.samples, job.number, job.buffer)
                done: Future[None] = Future()
                done.set_result(None)
                self._jobs[index] = job._replace(future=done)
                return

    def release(self, buffer: Buffer) -> None:
        self._free.append(buffer)
        self._begin()

    def _begin(self) -> None:
        while self._free and self._waiting:
            work = self._waiting.popleft(), self._begun, self._free.popleft()
            self._jobs.append(_Job(*work, self._helpers.submit(self._prepare, *work) if self._helpers else None))
            self._begun += 1

    def close(self) -> None:
        if self._helpers:
            self._helpers.shutdown(cancel_futures=True)
