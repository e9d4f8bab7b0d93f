"""Q-functions that fitted Q iteration fits outright: a regressor for each action."""

import inspect
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from torch import nn

from qfleet.common import usercode
from qfleet.common.config import LearnerConfig
from qfleet.common.errors import UsageError
from qfleet.common.messages import Arrays
from qfleet.common.regressors.base import Regressor
from qfleet.common.regressors.estimator import Estimator, scikit_learn_regressors
from qfleet.common.regressors.neighbours import Neighbours
from qfleet.common.regressors.trees import Trees
from qfleet.common.task import Task

AVERAGERS: dict[str, Any] = {"trees": Trees, "neighbours": Neighbours}


def _estimator_class(name: str) -> Any:
    """The class with `fit` and `predict` that `name` stands for, if it does."""
    if not usercode.is_name(name):
        return scikit_learn_regressors().get(name) if name[:1].isupper() else None
    found = usercode.resolve(name)
    fits = inspect.isclass(found) and hasattr(found, "fit") and hasattr(found, "predict")
    return found if fits and not issubclass(found, nn.Module) else None  # type: ignore[arg-type]


def is_regressor(name: str) -> bool:
    return name in AVERAGERS or _estimator_class(name) is not None


class RegressorQ:
    """Its regressors see standardised features. An action that has no data has Q = 0."""

    def __init__(self, config: LearnerConfig, task: Task, seed: int = 0) -> None:
        if task.images:
            raise UsageError(
                f"learner.network = {config.network!r} needs vectors or discrete observations, not images."
            )
        self._config, self._task, self._seed = config, task, seed
        self._factory = AVERAGERS.get(config.network) or _estimator_class(config.network)
        usercode.check_call(config.network, "**learner.network_kwargs", self._factory, **config.network_kwargs)
        self.new_regressor()
        self._centre, self._scale = np.zeros(1), np.ones(1)
        self.regressors: dict[int, Regressor] = {}

    def new_regressor(self) -> Regressor:
        kwargs = self._config.network_kwargs
        if self._config.network not in AVERAGERS:
            return Estimator(self._factory(**kwargs), self._seed)
        separate_states = self._factory is Trees and isinstance(self._task.observations, Discrete)
        return self._factory(**({"min_split": 2} if separate_states else {}) | kwargs)

    def standardise_by(self, observations: np.ndarray) -> None:
        rows = observations.reshape(len(observations), -1).astype(np.float64)
        self._scale = 1 / np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
        # Centring would give an intercept to a model that was told to have none.
        self._centre = rows.mean(0) * bool(self._config.network_kwargs.get("fit_intercept", True))

    def features(self, observations: np.ndarray) -> np.ndarray:
        """float32 [batch, features]."""
        standard = (observations.reshape(len(observations), -1) - self._centre) * self._scale
        return standard.clip(-1e15, 1e15).astype(np.float32)

    def q_values(self, observations: np.ndarray) -> np.ndarray:
        features, values = self.features(observations), np.zeros((len(observations), self._task.actions), np.float32)
        for action, regressor in self.regressors.items():
            values[:, action] = regressor.predict(features)
        return values

    def arrays(self) -> Arrays:
        own = {
            f"{action}/{name}": array for action, one in self.regressors.items() for name, array in one.arrays().items()
        }
        return {"centre": self._centre, "scale": self._scale} | own

    def load(self, arrays: Arrays) -> None:
        self._centre, self._scale = arrays["centre"].copy(), arrays["scale"].copy()
        by_action: dict[int, Arrays] = {}
        for key, array in arrays.items():
            action, _, name = key.partition("/")
            if name:
                by_action.setdefault(int(action), {})[name] = array.copy()
        self.regressors = {action: self.new_regressor() for action in by_action}
        for number, regressor in self.regressors.items():
            regressor.load(by_action[number], len(self._scale))
