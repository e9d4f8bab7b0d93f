"""The learner for methods that act and learn in turn: it allows a round of play, and then fits Q to all the data."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from qfleet.common import seeds
from qfleet.common.config import Config
from qfleet.common.messages import EVERYTHING, Broadcast, Notice, Published, ReplayReader
from qfleet.common.returns import ReturnRule
from qfleet.common.task import Task
from qfleet.learner.acting_weights import Diverged, Snapshot
from qfleet.learner.batch_update import BatchUpdate, Fit
from qfleet.learner.data import Stored
from qfleet.learner.decode import Decoder
from qfleet.learner.fitters import RegressorFitter

_PIECES_IN_A_STEP = 8


class RoundLearner:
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
        self._last_step = math.inf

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
        self._replay.request(count, Notice(self._ticks_allowed, self._replay.stored, self._published))

    def _begin_round(self) -> bool:
        samples = self._replay.receive()
        if not samples and not self._replay.busy and not self._round_is_in():
            self._ask(0)
            self._replay.receive()
        if not samples and not self._replay.busy and self._round_is_in():
            if self._replay.stored < self._config.replay.min_size:
                self._close_round()
                return False
            self._ask(self._samples_wanted())
            samples = self._replay.receive()
        if samples:
            self._fitting = self._update.run(Stored(samples, self._decoder), self._rng)
        return bool(samples)

    def _round_is_in(self) -> bool:
        stored = self._replay.stored
        return stored > self._steps_fitted and (self._ticks_stored >= self._ticks_allowed or stored >= self._last_step)

    def _samples_wanted(self) -> int:
        """All the data, unless the round needs so little of it that a sample is cheaper."""
        rounds, replay = self._config.rounds, self._config.replay
        needed = rounds.fits * rounds.updates * self._config.learner.batch_size
        few = needed * replay.chunk_steps < min(self._replay.stored, replay.capacity)
        return needed if few and not isinstance(self._update.fitter, RegressorFitter) else EVERYTHING

    def _close_round(self) -> None:
        self._steps_fitted, self._ticks_fitted = self._replay.stored, self._ticks_stored

    def _end_round(self) -> None:
        self._latest = Snapshot(self._update.fitter.arrays(), self._update.fitter.work.updates)
        self._published = Published(self._latest.updates, self._broadcast.put(self._latest.arrays))
        self._fitting = None
        self._close_round()
        self._ask(0)

    def expect(self, steps: int) -> None:
        """Play has ended after this many steps, which makes the last round."""
        self._last_step = steps

    def snapshot(self) -> Snapshot:
        """Q as the last whole round left it."""
        return self._latest

    def finish(self) -> tuple[Snapshot, str | None]:
        return self._latest, self._divergence

    def report(self) -> dict[str, Any]:
        """Counters, and the fits since the last report."""
        fits, self._fits = self._fits, []
        return vars(self._update.fitter.work) | {
            "settled": self._steps_fitted >= self._last_step,
            "divergence": self._divergence,
            "rounds": self._update.rounds,
            "fits": [fit._asdict() for fit in fits],
        }

    def close(self) -> None:
        pass
