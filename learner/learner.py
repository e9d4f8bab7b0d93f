"""The learner: samples the replay, updates Q, publishes weights and gives the actors credit."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from qfleet.common.config import Config
from qfleet.common.messages import Broadcast, Epoch, Notice, Port, Published, ReplayReader, Samples
from qfleet.common.networks import Compact, zero_output
from qfleet.common.returns import ReturnRule
from qfleet.common.task import Task
from qfleet.learner import graph
from qfleet.learner.acting_weights import ActingWeights, Diverged, Snapshot
from qfleet.learner.batch import empty_batch
from qfleet.learner.decode import Decoder
from qfleet.learner.device_pipeline import DevicePipeline
from qfleet.learner.limiter import RateLimiter
from qfleet.learner.pipeline import CpuPipeline, Pipeline
from qfleet.learner.update import DqnUpdate, choose_device
from qfleet.learner.work import Work, standing

_CALIBRATION_SAMPLES = 1024


class Learner:
    MOMENT = ("_replay", "_batches_in_hand", "_published", "_last_good")

    def __init__(
        self, config: Config, task: Task, network: nn.Module, replay: ReplayReader, broadcast: Broadcast, threaded: bool
    ) -> None:
        self._config, self._task, self._replay, self._broadcast = config.learner, task, replay, broadcast
        self._prioritised = config.replay.priority_exponent > 0
        self.update = DqnUpdate(config.learner, network, choose_device(config.learner.device))
        self._limiter = RateLimiter(config)
        beta = config.replay.importance_exponent if self._prioritised else 0.0
        self._decoder = Decoder(task, ReturnRule.of(config), beta, config)
        self._pipeline = self._make_pipeline(threaded)
        self._acting = ActingWeights(self.update.online, config.learner)
        self._last_good = self._acting.latest
        self._published: Published | None = None
        self._divergence: str | None = None
        self._warnings: list[str] = []
        self._work = Work()
        self._undone_updates = 0  # those of learners before this one that no checkpoint kept

    def _make_pipeline(self, threaded: bool) -> Pipeline:
        config = self._config
        if self.update.device.type == "cpu":
            return CpuPipeline(config, self._task, self._decoder, self.update, threaded)
        helpers = (config.threads or 1) if threaded and self._task.images else 0
        return DevicePipeline(config, self._task, self._decoder, self.update, helpers, self._accelerate)

    def _accelerate(self, step: graph.Step) -> graph.Step:
        wanted = not self._config.runs_users_code if self._config.cuda_graph is None else self._config.cuda_graph
        return graph.checked(step, self.update.state(), self._warnings.append) if wanted else step

    @contextlib.contextmanager
    def _stopping_on_divergence(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            self._divergence = str(error)

    def step(self) -> bool:
        """Make one update if a batch is in hand. Returns whether one was."""
        if self._divergence:
            return False
        with self._stopping_on_divergence():
            self._receive()
            if not self._replay.busy and len(self._pipeline.prefetcher) <= self._config.prefetch_batches:
                self._request()
                self._receive()
            had_batch = bool(self._pipeline.prefetcher)
            if had_batch:
                self._pipeline.train()
            due = had_batch and self.update.updates % self._config.publish_period_updates == 0
            self._collect(wait=not had_batch)
            if due:
                self._publish(wait=True)
                self._acting.begin_refresh(self.update.updates)
            self._publish(wait=not had_batch)
            return had_batch
        return False

    def _request(self) -> None:
        stored, begun = self._replay.stored, self._undone_updates + self.update.updates
        owed = self._limiter.updates_due(stored) - begun - len(self._pipeline.prefetcher)
        batches = max(0, min(owed, self._config.prefetch_batches))
        if batches and self._published is None:
            usual = self._config.prefetch_batches * self._config.batch_size  # what the object store is sized for
            count = min(usual, _CALIBRATION_SAMPLES) if self._task.images else _CALIBRATION_SAMPLES
        else:
            count = batches * self._config.batch_size
        # With the whole replay lost, no update can pay for more play until there has been some.
        paid = begun + max(0, owed) * self._replay.empty
        ticks = self._limiter.ticks_allowed(paid, self._replay.epoch.played.steps)
        self._replay.request(count, Notice(ticks, stored, self._published))

    def _receive(self) -> None:
        samples = self._replay.receive()
        if samples and self._published is None:
            self._calibrate(samples)
        elif samples:
            self._pipeline.prefetcher.add(samples)

    def _calibrate(self, samples: Samples) -> None:
        batch = empty_batch(self._task, len(samples))
        self._decoder(samples, batch)
        self._some_observations = batch.observations[:8].clone()
        if isinstance(self.update.online, Compact):  # after its norm, a random head gives noise as large as a reward
            zero_output(self.update.online)
        self.update.calibrate(batch.observations)
        self._acting.begin_refresh(0)
        self._publish(wait=True)

    def _collect(self, wait: bool) -> None:
        for number, ids, figures in self._pipeline.results(wait):
            self._work.add(figures)
            if number > self._acting.latest.updates:  # weights are good once a finite loss has come from them
                self._last_good = self._acting.latest
            if self._prioritised:
                self._replay.reprioritise(ids, figures[min(1, len(figures) - 1)])

    def _publish(self, wait: bool) -> None:
        if self._acting.end_refresh(wait):
            self._put(self._acting.latest)

    def _put(self, snapshot: Snapshot) -> None:
        self._published = Published(self._undone_updates + snapshot.updates, self._broadcast.put(snapshot.arrays))

    def join(self, epoch: Epoch, shards: Mapping[int, Port], done: dict[str, Any]) -> None:
        """Begin an epoch. `done` is the run's work so far, which a learner that has gone back does not make up."""
        self._replay.connect(epoch, shards)
        if epoch.actors:
            self._limiter.follow(epoch.actors)
        if done.get("updates", 0) > self._work.updates:
            self._undone_updates, self._work = done["updates"] - self.update.updates, Work(**done)
            if self._published:
                self._put(self._acting.latest)

    def save(self) -> dict[str, Any] | None:
        """None after a divergence."""
        with self._stopping_on_divergence():
            self._collect(wait=True)
        if self._divergence or not (update := self.update.save()):
            return None
        return {
            "update": update,
            "acting": list(self._acting.latest),
            "work": dict(vars(self._work)),
            "observations": self._some_observations.numpy() if self._published else None,
            "random": self._replay.rng.bit_generator.state,
        }

    def load(self, state: dict[str, Any]) -> None:
        self.update.load(state["update"])
        self._work, self._replay.rng.bit_generator.state = Work(**state["work"]), state["random"]
        self._undone_updates = self._work.updates - self.update.updates
        self._pipeline.prefetcher.next_number = self.update.updates
        arrays, updates = state["acting"]
        self._last_good = self._acting.latest = Snapshot(
            {name: array.copy() for name, array in arrays.items()}, updates
        )
        if state["observations"] is not None:
            self._some_observations = torch.tensor(state["observations"])
            self._put(self._acting.latest)

    @property
    def _batches_in_hand(self) -> list[Samples]:
        return self._pipeline.prefetcher.batches

    @_batches_in_hand.setter
    def _batches_in_hand(self, batches: list[Samples]) -> None:
        for samples in batches:
            self._pipeline.prefetcher.add(samples)

    def snapshot(self) -> Snapshot:
        """The weights to save while the run goes on, or after a divergence: the latest that are known to be good."""
        return self._last_good

    def finish(self) -> tuple[Snapshot, str | None]:
        """The weights to save at the end, which take in the latest updates, and the cause of any divergence."""
        if not self._divergence:
            with self._stopping_on_divergence():
                self._collect(wait=True)
                # No loss has yet been computed from the last update's weights.
                if self.update.updates and not self.update.values(self._some_observations).isfinite().all():
                    raise Diverged(f"Q is not finite after update {self.update.updates:,}")
                self._acting.end_refresh(wait=True)
                if self.update.updates > self._acting.latest.updates:
                    self._acting.begin_refresh(self.update.updates)
                    self._acting.end_refresh(wait=True)
                return self._acting.latest, None
        return self._last_good, self._divergence

    def report(self) -> dict[str, Any]:
        """Counters, and the warnings since the last report."""
        stored, warnings = self._replay.stored, self._warnings.copy()
        self._warnings.clear()
        done = self._work.updates >= self._limiter.updates_due(stored) or self._replay.empty
        facts = {"work": dict(vars(self._work)), "divergence": self._divergence, "warnings": warnings}
        return facts | standing(self._replay, done)

    def close(self) -> None:
        self._pipeline.prefetcher.close()
