"""From compressed samples to updates on a GPU, without the host ever waiting for the update that it just began.

Helpers decode into pinned buffers. A copy stream moves each to one of two buffers on the device while the last
update runs, and results come back through pinned memory. Torch's stand-ins for streams let all this run on a CPU too.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from qfleet.common.config import LearnerConfig
from qfleet.common.messages import Samples
from qfleet.common.task import Task
from qfleet.learner.batch import Batch, empty_batch
from qfleet.learner.decode import Decoder
from qfleet.learner.graph import Step
from qfleet.learner.pipeline import BUFFERS, Result
from qfleet.learner.prefetch import Prefetcher
from qfleet.learner.readback import Readback
from qfleet.learner.update import DqnUpdate

_UPDATES_IN_FLIGHT = 3


class Packed(NamedTuple):
    """A batch in which `next_observations` holds only the newest frames: the others are in `observations`."""

    batch: Batch
    gaps: torch.Tensor  # int64 [batch]: the steps from each observation to the next

    @classmethod
    def empty(cls, task: Task, config: LearnerConfig, **placement: Any) -> Packed:
        batch = empty_batch(task, config.batch_size, min(config.longest_n_step, task.stack), **placement)
        return cls(batch, torch.ones(config.batch_size, dtype=torch.int64, **placement))

    def copy_from(self, other: Packed) -> None:
        for mine, theirs in zip((*self.batch, self.gaps), (*other.batch, other.gaps), strict=True):
            mine.copy_(theirs, non_blocking=True)

    def unpack(self) -> Batch:
        now, newest = self.batch.observations, self.batch.next_observations
        if newest.shape == now.shape:
            return self.batch
        stack, sent = now.shape[1], newest.shape[1]
        rows, frames = (torch.arange(count, device=now.device) for count in now.shape[:2])
        shifted = frames + self.gaps[:, None]
        places = torch.where(shifted < stack, shifted, frames + sent)
        return self.batch._replace(next_observations=torch.cat([now, newest], 1)[rows[:, None], places])


class _InFlight(NamedTuple):
    number: int
    samples: Samples
    figures: Readback
    host: Packed


class DevicePipeline:
    """`accelerate` is given the step once a batch is in place, and may return a faster one for the present rate."""

    def __init__(
        self,
        config: LearnerConfig,
        task: Task,
        decoder: Decoder,
        update: DqnUpdate,
        helpers: int,
        accelerate: Callable[[Step], Step],
    ) -> None:
        self._decoder, self._update, self._accelerate = decoder, update, accelerate
        self._backend: Any = torch.get_device_module(update.device)
        pinned = update.device.type == "cuda"
        buffers = [Packed.empty(task, config, pin_memory=pinned) for _ in range(BUFFERS + helpers)]
        self.prefetcher = Prefetcher(self._prepare, buffers, config.batch_size, helpers)
        self._input, *self._staging = (Packed.empty(task, config, device=update.device) for _ in range(3))
        self._copy_stream = self._backend.Stream()
        self._copy_stream.wait_stream(self._backend.current_stream())  # until the buffers above are zeroed
        self._staging_read = [self._backend.Event(), self._backend.Event()]
        self._in_flight: deque[_InFlight] = deque()
        self._results: list[Result] = []
        self._steps_by_rate: dict[float, Step] = {}

    def _prepare(self, samples: Samples, number: int, buffer: Packed) -> None:
        buffer.gaps.numpy()[:] = self._decoder(samples, buffer.batch, number)

    def _eager_step(self) -> torch.Tensor:
        return self._update.gradient_step(self._input.unpack())

    def _step(self) -> torch.Tensor:
        rate, eager = self._update.learning_rate, self._eager_step
        if rate not in self._steps_by_rate:
            declined = eager in self._steps_by_rate.values()
            self._steps_by_rate[rate] = eager if declined else self._accelerate(eager)
        return self._steps_by_rate[rate]()

    def train(self) -> None:
        if len(self._in_flight) >= _UPDATES_IN_FLIGHT:
            self._collect_oldest()
        samples, host = self.prefetcher.take()
        slot, compute = self._update.updates % 2, self._backend.current_stream()
        with self._backend.stream(self._copy_stream):
            self._staging_read[slot].wait(self._copy_stream)
            self._staging[slot].copy_from(host)
        compute.wait_stream(self._copy_stream)
        self._input.copy_from(self._staging[slot])
        self._staging_read[slot].record(compute)
        figures = Readback({"figures": self._step()})
        self._update.count()
        self._in_flight.append(_InFlight(self._update.updates, samples, figures, host))

    def _collect_oldest(self) -> None:
        number, samples, figures, host = self._in_flight.popleft()
        self._results.append(Result(number, samples.ids, figures.result()["figures"]))
        self.prefetcher.release(host)  # its update is over, so its copy is too

    def results(self, wait: bool = False) -> list[Result]:
        while self._in_flight and (wait or self._in_flight[0].figures.done()):
            self._collect_oldest()
        results, self._results = self._results, []
        return results
