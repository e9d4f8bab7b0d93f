"""The learner: samples the replay, updates Q, publishes weights and gives the actors credit."""

from typing import Any, NamedTuple

from torch import nn

from qfleet.common.config import Config
from qfleet.common.messages import Arrays, Broadcast, Notice, Published, ReplayReader, Samples
from qfleet.common.returns import ReturnRule
from qfleet.common.task import Task
from qfleet.learner.acting_weights import ActingWeights
from qfleet.learner.batch import empty_batch
from qfleet.learner.decode import Decoder
from qfleet.learner.limiter import RateLimiter
from qfleet.learner.prefetch import BUFFERS, Prefetcher
from qfleet.learner.update import Diverged, DqnUpdate, choose_device

_CALIBRATION_SAMPLES = 1024
_CALIBRATION_BYTES = 2**25


class Snapshot(NamedTuple):
    arrays: Arrays
    updates: int


class Learner:
    def __init__(
        self, config: Config, task: Task, network: nn.Module, replay: ReplayReader, broadcast: Broadcast, threaded: bool
    ) -> None:
        self._config, self._task, self._replay, self._broadcast = config.learner, task, replay, broadcast
        self._prioritised = config.replay.priority_exponent > 0
        self.update = DqnUpdate(config.learner, network, choose_device(config.learner.device))
        self._limiter = RateLimiter(config)
        beta = config.replay.importance_exponent if self._prioritised else 0.0
        self._decoder = Decoder(task, ReturnRule.of(config), config.replay.chunk_steps, beta)
        pinned = self.update.device.type == "cuda"
        threaded = threaded and task.images  # vectors decode in less time than a hand-over to a thread takes
        buffers = [empty_batch(task, config.learner.batch_size, pinned) for _ in range(BUFFERS if threaded else 1)]
        self._prefetcher = Prefetcher(self._decoder, buffers, threaded)
        self._acting = ActingWeights(self.update.online, config.learner.weight_average)
        self._last_good = Snapshot(self._acting.latest, 0)
        self._published: Published | None = None
        self._divergence: str | None = None
        self._batches_requested = 0
        self._loss_sum = 0.0
        self._q_sum: float | None = None

    def step(self) -> bool:
        """Make one update if a batch is in hand. Returns whether one was."""
        if self._divergence:
            return False
        try:
            self._receive()
            if not self._replay.busy and len(self._prefetcher) <= self._config.prefetch_batches:
                self._request()
                self._receive()
            if not self._prefetcher:
                return False
            self._train()
        except Diverged as error:
            self._divergence = str(error)
        return True

    def _request(self) -> None:
        stored = self._replay.stored
        batches = min(self._limiter.updates_due(stored) - self._batches_requested, self._config.prefetch_batches)
        if batches and self._published is None:
            count = max(2, min(_CALIBRATION_SAMPLES, _CALIBRATION_BYTES // (self._task.frame_bytes * self._task.stack)))
        else:
            count = batches * self._config.batch_size
            self._batches_requested += batches
        self._replay.request(count, Notice(self._limiter.ticks_allowed(self.update.updates), stored, self._published))

    def _receive(self) -> None:
        samples = self._replay.receive()
        if samples and self._published is None:
            self._calibrate(samples)
        elif samples:
            self._prefetcher.add(samples)

    def _calibrate(self, samples: Samples) -> None:
        self.update.calibrate(self._decoder(samples, empty_batch(self._task, len(samples))).observations)
        self._publish()

    def _train(self) -> None:
        batch, ids = self._prefetcher.take()
        result = self.update(batch)
        self._last_good = Snapshot(self._acting.latest, self._acting.version)  # published, and a finite loss followed
        if self._prioritised:
            self._replay.reprioritise(ids, result.errors)
        self._loss_sum += result.loss
        if result.q is not None:
            self._q_sum = (self._q_sum or 0.0) + result.q
        if self.update.updates % self._config.publish_period_updates == 0:
            self._publish()

    def _publish(self) -> None:
        self._acting.refresh(self.update.updates)
        self._published = Published(self._acting.version, self._broadcast.put(self._acting.latest))

    def snapshot(self) -> Snapshot:
        """The weights to save: the actors' latest, or after a divergence the last good ones. It changes nothing."""
        return self._last_good if self._divergence else Snapshot(self._acting.latest, self._acting.version)

    def finish(self) -> Snapshot:
        """As `snapshot`, after taking in the updates since the last publication. For the end of a run."""
        if not self._divergence and self.update.updates > self._acting.version:
            try:
                self._acting.refresh(self.update.updates)
            except Diverged as error:
                self._divergence = str(error)
        return self.snapshot()

    def report(self) -> dict[str, Any]:
        stored, updates = self._replay.stored, self.update.updates
        return {
            "updates": updates,
            "updates_owed": self._limiter.updates_due(stored) - updates,
            "stored": stored,
            "loss_sum": self._loss_sum,
            "q_sum": self._q_sum,
            "divergence": self._divergence,
        }

    def close(self) -> None:
        self._prefetcher.close()
