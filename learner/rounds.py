"""The learner for methods that act and learn in turn: it allows a round of play, and then fits Q to all the data."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from qfleet.common import seeds
from qfleet.common.config import Config
from qfleet.common.messages import EVERYTHING, Broadcast, Epoch, Notice, Port, Published, ReplayReader, Samples
from qfleet.common.returns import ReturnRule
from qfleet.common.task import Task
from qfleet.learner.acting_weights import Diverged, Snapshot
from qfleet.learner.batch_update import BatchUpdate, Fit
from qfleet.learner.data import Stored
from qfleet.learner.decode import Decoder
from qfleet.learner.fitters import RegressorFitter
from qfleet.learner.work import Work, standing

_PIECES_IN_A_STEP = 8


class RoundLearner:
    """A checkpoint in the middle of a round's update holds the state from before it."""

    MOMENT = ("_replay", "_published", "_drawn", "_work_so_far")

    def __init__(self, config: Config, task: Task, replay: ReplayReader, broadcast: Broadcast) -> None:
        self._config, self._replay, self._broadcast = config, replay, broadcast
        self._decoder, self._update = Decoder(task, ReturnRule.of(config), 0.0), BatchUpdate(config, task)
        self._rng = seeds.stream(config.seed, "rounds")
        self._latest = Snapshot(self._update.fitter.arrays(), 0)
        self._published: Published | None = None
        self._fitting: Iterator[Fit | None] | None = None
        self._fits: list[Fit] = []
        self._divergence: str | None = None
        self._steps_fitted = self._ticks_fitted = 0  # that were stored when the last round was closed
        self._before_round: dict[str, Any] | None = None
        self._drawn: Samples | None = None  # for the round under way, if that is not all the data

    @property
    def _ticks_stored(self) -> int:
        return self._replay.games if self._config.rounds.episodes else self._replay.stored // self._config.actors.envs

    @property
    def _ticks_allowed(self) -> int:
        rounds, budget, envs = self._config.rounds, self._config.budget, self._config.actors.envs
        if rounds.episodes:
            return min(self._ticks_fitted + rounds.episodes, budget.episodes or 2**63)
        return min(self._ticks_fitted + -(-(rounds.steps or 1) // envs), -(-(budget.steps or 2**63) // envs))

    def step(self) -> bool:
        """Go on with a round's update, if its data is in. Returns whether it did."""
        if self._divergence or not (self._fitting or self._begin_round()):
            return False
        try:
            pieces = list(itertools.islice(self._fitting or (), _PIECES_IN_A_STEP))
            self._fits += filter(None, pieces)
            if len(pieces) < _PIECES_IN_A_STEP:
                self._end_round()
        except Diverged as error:
            self._divergence = str(error)
        return True

    def _ask(self, count: int) -> None:
        played = self._replay.epoch.played
        ticks = self._ticks_allowed - (
            played.games if self._config.rounds.episodes else played.steps // self._config.actors.envs
        )
        self._replay.request(count, Notice(max(0, ticks), self._replay.stored, self._published))

    def _begin_round(self) -> bool:
        samples = self._drawn or self._replay.receive()
        if not samples and not self._replay.busy and not self._round_is_in():
            self._ask(0)
            self._replay.receive()
        if not samples and not self._replay.busy and self._round_is_in():
            if self._replay.stored < self._config.replay.min_size or self._replay.empty:
                self._steps_fitted, self._ticks_fitted = self._replay.stored, self._ticks_stored
                return False
            self._ask(self._samples_wanted())
            samples = self._replay.receive()
        if not samples or self._replay.cut_off:
            return False
        dials = self._config.rounds
        if dials.fits * (dials.updates + 1) >= _PIECES_IN_A_STEP or isinstance(self._update.fitter, RegressorFitter):
            self._before_round = self.save()
        self._drawn = None if self._samples_wanted() == EVERYTHING else samples
        self._closes_at = self._replay.stored, self._ticks_stored
        self._fitting = self._update.run(Stored(samples, self._decoder), self._rng)
        return True

    def _round_is_in(self) -> bool:
        stored, epoch = self._replay.stored, self._replay.epoch
        full = self._ticks_stored >= self._ticks_allowed and (
            stored > self._steps_fitted or self._ticks_stored > self._ticks_fitted
        )
        last = epoch.closing and stored >= epoch.played.steps and stored > self._steps_fitted
        return (full or last) and not self._replay.cut_off

    def _samples_wanted(self) -> int:
        """All the data, unless the round needs so little of it that a sample is cheaper."""
        rounds, replay = self._config.rounds, self._config.replay
        needed = rounds.fits * rounds.updates * self._config.learner.batch_size
        few = needed * replay.chunk_steps < min(self._replay.stored, replay.capacity)
        return needed if few and not isinstance(self._update.fitter, RegressorFitter) else EVERYTHING

    def _end_round(self) -> None:
        self._publish()
        self._steps_fitted, self._ticks_fitted = self._closes_at
        self._fitting = self._drawn = self._before_round = None
        if not self._replay.busy:
            self._ask(0)
            self._replay.receive()

    def _publish(self) -> None:
        self._latest = Snapshot(self._update.fitter.arrays(), self._update.fitter.work.updates)
        self._published = Published(self._latest.updates, self._broadcast.put(self._latest.arrays))

    def join(self, epoch: Epoch, shards: Mapping[int, Port], done: dict[str, Any]) -> None:
        """Begin an epoch. `done` is the run's work so far."""
        self._replay.connect(epoch, shards)
        if done.get("updates", 0) > self._update.fitter.work.updates:
            self._update.fitter.work = Work(**done)

    def save(self) -> dict[str, Any] | None:
        if self._divergence or self._before_round:
            return None if self._divergence else self._before_round
        fitted = [self._steps_fitted, self._ticks_fitted]
        return {"update": self._update.save(), "fitted": fitted, "random": self._rng.bit_generator.state}

    def load(self, state: dict[str, Any]) -> None:
        self._update.load(state["update"])
        (self._steps_fitted, self._ticks_fitted), self._rng.bit_generator.state = state["fitted"], state["random"]
        if self._update.rounds:
            self._publish()

    @property
    def _work_so_far(self) -> dict[str, Any]:
        """Less that of the round under way, which an exact resume does again."""
        return self._before_round["update"]["work"] if self._before_round else vars(self._update.fitter.work)

    @_work_so_far.setter
    def _work_so_far(self, work: dict[str, Any]) -> None:
        self._update.fitter.work = Work(**work)

    def snapshot(self) -> Snapshot:
        """Q as the last whole round left it."""
        return self._latest

    def finish(self) -> tuple[Snapshot, str | None]:
        return self._latest, self._divergence

    def report(self) -> dict[str, Any]:
        """Counters, and the fits since the last report."""
        fits, self._fits = self._fits, []
        return standing(self._replay, self._steps_fitted >= self._replay.stored) | {
            "work": dict(vars(self._update.fitter.work)),
            "divergence": self._divergence,
            "rounds": self._update.rounds,
            "fits": [fit._asdict() for fit in fits],
        }

    def close(self) -> None:
        pass
