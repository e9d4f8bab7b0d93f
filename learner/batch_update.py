"""The batch update: a round's fits on all the data. Its dials make it Q-learning, batch replay or FQI."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qfleet.common import usercode
from qfleet.common.config import Config
from qfleet.common.errors import RunFailed
from qfleet.common.regressors import is_regressor
from qfleet.common.task import Task
from qfleet.learner.acting_weights import Diverged
from qfleet.learner.data import Data
from qfleet.learner.fitters import RegressorFitter, make_fitter
from qfleet.learner.work import Work

_ALLOWANCE = 10  # times the largest that a true Q-value can be
_REPORTS_OF_SINGLE_STEPS = 10  # in a round


class Fit(NamedTuple):
    round: int
    fit: int
    q_change: float  # the largest since the last report
    largest_q: float
    converged: bool


def diverged(config: Config, cause: str, kept: str = " The last good weights are kept.") -> RunFailed:
    remedy = "a lower learner.learning_rate, or smaller rewards"
    if is_regressor(config.learner.network):
        remedy = "learner.network = 'trees' or 'neighbours', which only average and so cannot diverge"
    return RunFailed(f"The learner diverged: {cause}.{kept} Try {remedy}.")


class BatchUpdate:
    def __init__(self, config: Config, task: Task) -> None:
        self._dials, self._learner = config.rounds, config.learner
        self.fitter = make_fitter(config, task)
        single_steps = self._dials.updates == 1 and not isinstance(self.fitter, RegressorFitter)
        # Measuring the change costs more than one gradient step does.
        self._report_every = self._dials.fits // _REPORTS_OF_SINGLE_STEPS if single_steps else 1
        self.rounds = 0
        self.horizon = 0.0  # the sum of the discounts of the rewards that Q has taken in

    def run(self, data: Data, rng: np.random.Generator) -> Iterator[Fit | None]:
        """One round. It pauses often, with a report or with None. Raises Diverged."""
        fitter, dials, every = self.fitter, self._dials, self._report_every
        fitter.begin(data, rng)
        if dials.reset:
            fitter.reset()
            self.horizon = 0.0
        before = fitter.watched_values() if every else None
        for number in range(1, dials.fits + 1):
            yield from fitter.fit(number)
            self.horizon = 1 + self._learner.gamma * self.horizon
            self._check(fitter.largest_q, number)
            if before is not None and (number % every == 0 or number == dials.fits):
                values = fitter.watched_values()
                largest, change, before = float(np.abs(values).max()), float(np.abs(values - before).max()), values
                self._check(largest, number)
                converged = dials.tolerance > 0 and change <= dials.tolerance * largest
                yield Fit(self.rounds + 1, number, change, largest, converged)
                if converged:
                    break
        self.rounds += 1

    def save(self) -> dict[str, Any]:
        """Between rounds."""
        fitter = self.fitter
        counts = {"rounds": self.rounds, "horizon": self.horizon, "largest_return": fitter.largest_return}
        return {"fitter": fitter.save(), "work": dict(vars(fitter.work))} | counts

    def load(self, state: dict[str, Any]) -> None:
        self.fitter.load(state["fitter"])
        self.fitter.work, self.fitter.largest_return = Work(**state["work"]), state["largest_return"]
        self.rounds, self.horizon = state["rounds"], state["horizon"]

    def _check(self, largest_q: float, number: int) -> None:
        possible = self.fitter.largest_return * self.horizon / (1 - self._learner.advantage)
        # A user's loss may aim at anything.
        allowed = np.finfo(np.float32).max if usercode.is_name(self._learner.loss) else _ALLOWANCE * possible
        if not largest_q <= allowed:
            raise Diverged(
                f"Q reached {largest_q:.3g} in size at fit {number:,} of round {self.rounds + 1:,}, where the rewards "
                f"allow at most {possible:.3g}"
            )
