"""The two ways to fit Q to labels from the Q before it: gradient steps, and a regressor."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch

from qfleet.common import seeds
from qfleet.common.config import Config
from qfleet.common.messages import Arrays
from qfleet.common.networks import zero_output
from qfleet.common.qfunction import make_network, to_arrays
from qfleet.common.regressors import RegressorQ, is_regressor
from qfleet.common.task import Task
from qfleet.learner.acting_weights import Diverged
from qfleet.learner.batch import Batch
from qfleet.learner.data import Data
from qfleet.learner.losses import bellman_target
from qfleet.learner.update import DqnUpdate, choose_device
from qfleet.learner.work import Work

_WATCHED_ROWS = 1024


class Fitter(Protocol):
    work: Work
    largest_return: float  # in size, of those trained on
    largest_q: float  # in size, in the last fit

    def begin(self, data: Data, rng: np.random.Generator) -> None: ...

    def reset(self) -> None:
        """Back to Q = 0."""

    def fit(self, number: int) -> Iterator[None]:
        """Make this round's fit `number`, from 1, pausing after each piece of work."""

    def watched_values(self) -> np.ndarray:
        """Q at some of the data, always the same within a round."""

    def arrays(self) -> Arrays: ...

    def save(self) -> Any:
        """Between rounds."""

    def load(self, state: Any) -> None: ...


class GradientFitter:
    """DQN's update, with the target network copied after each fit: labelling a sample then equals labelling all."""

    def __init__(self, config: Config, task: Task) -> None:
        self._steps, self._batch_size = config.rounds.updates, config.learner.batch_size
        network = make_network(config.learner, task, int(seeds.stream(config.seed, "learner").integers(2**63)))
        zero_output(network)
        settings = config.learner.replace(target_period_updates=self._steps)
        self.update = DqnUpdate(settings, network, choose_device(settings.device))
        self._start = [weight.detach().clone() for weight in self.update.online.parameters()]
        self.work = Work()
        self.largest_return, self.largest_q = 1.0, 0.0  # an optimiser's steps need not shrink with the rewards

    def begin(self, data: Data, rng: np.random.Generator) -> None:
        self._data, self._rng = data, rng
        self._watched: torch.Tensor | None = None
        if not self.update.updates:
            self.update.calibrate(self._some_observations())

    def _some_observations(self) -> torch.Tensor:
        rows = np.linspace(0, self._data.size - 1, min(self._data.size, _WATCHED_ROWS)).astype(np.int64)
        return self._data.batch(rows).observations

    def reset(self) -> None:
        self.update.restart_from(self._start)

    def fit(self, number: int) -> Iterator[None]:
        self.largest_q = 0.0
        for _ in range(self._steps):
            batch = self._data.batch(self._rng.integers(self._data.size, size=self._batch_size))
            self.largest_return = max(self.largest_return, float(np.abs(batch.returns.numpy()).max()))
            if self.update.device.type != "cpu":
                batch = Batch(*(column.to(self.update.device) for column in batch))
            figures = self.update.gradient_step(batch).cpu().numpy()
            self.update.count()
            self.work.add(figures)
            if len(figures) == 3:
                self.largest_q = max(self.largest_q, float(np.abs(figures[2]).max()))
            yield

    def watched_values(self) -> np.ndarray:
        observations = self._some_observations() if self._watched is None else self._watched
        self._watched = observations
        return self.update.values(observations).numpy()

    def arrays(self) -> Arrays:
        arrays = to_arrays(self.update.online)
        if not all(np.isfinite(arrays[name]).all() for name in self.update.parameter_names):
            raise Diverged(f"the weights are not finite after update {self.work.updates:,}")
        return arrays

    def save(self) -> Any:
        return self.update.save()

    def load(self, state: Any) -> None:
        self.update.load(state)


class RegressorFitter:
    """Labels every transition, and fits each action's regressor to the labels of that action's transitions."""

    def __init__(self, config: Config, task: Task) -> None:
        self.q, self._actions, self._fits = (
            RegressorQ(config.learner, task, config.seed),
            task.actions,
            config.rounds.fits,
        )
        self.work = Work()
        self.largest_return = self.largest_q = 0.0

    def begin(self, data: Data, rng: np.random.Generator) -> None:
        batch = data.batch(np.arange(data.size))
        now, actions, ended = batch.observations.numpy(), batch.actions.numpy(), batch.discounts.numpy() == 0
        later = batch.next_observations.numpy()
        later[ended] = now[ended]  # what follows an end is never used, and may be far from all the data
        self._batch = batch._replace(returns=batch.returns.double())
        self.largest_return = max(self.largest_return, float(batch.returns.abs().max()))
        self._later = self.q.q_values(later).astype(np.float64)
        self.q.standardise_by(now)
        self._rows = {int(action): np.flatnonzero(actions == action) for action in np.unique(actions)}
        self.q.regressors = {action: self.q.new_regressor() for action in self._rows}
        inputs, queries = self.q.features(now), self.q.features(later)
        for action, rows in self._rows.items():
            self.q.regressors[action].prepare(inputs[rows], queries, rng)

    def reset(self) -> None:
        self._later = np.zeros_like(self._later)

    def _known(self, next_observations: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._later)

    def fit(self, number: int) -> Iterator[None]:
        # Trees grow anew at fits 1, 4, 16 and so on. Their structure is fixed for the last half, so that Q converges.
        restructure = number == 1 or (number.bit_count() == 1 and number.bit_length() % 2 and 2 * number <= self._fits)
        labels, later = bellman_target(self._known, self._known, self._batch).numpy(), np.zeros_like(self._later)
        for action, rows in self._rows.items():
            later[:, action] = self.q.regressors[action].fit(labels[rows], bool(restructure))
            yield
        self._later, self.largest_q = later, float(np.abs(later).max())
        self.work.updates += 1
        self.work.samples += len(labels)

    def watched_values(self) -> np.ndarray:
        return self._later

    def arrays(self) -> Arrays:
        return self.q.arrays()

    def save(self) -> Any:
        return self.q.arrays()

    def load(self, state: Any) -> None:
        self.q.load(state)


def make_fitter(config: Config, task: Task) -> Fitter:
    return (RegressorFitter if is_regressor(config.learner.network) else GradientFitter)(config, task)
