"""A trained agent, loaded from its run folder. It needs no Ray and no GPU, and computes in fp32."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from qfleet.actors import envs
from qfleet.common import usercode
from qfleet.common.config import Config
from qfleet.common.errors import UsageError
from qfleet.common.qfunction import NetworkQ, make_network
from qfleet.runs import weights
from qfleet.runs.folder import Run

_ROWS_AT_ONCE = 512


class Agent:
    def __init__(self, run: Run, config: Config, saved: weights.Weights) -> None:
        self.run, self.config, self.task = run, config, saved.task
        self.steps, self.updates = saved.steps, saved.updates
        usercode.refuse_code_from(run.path, [config.learner.network])
        self._q = NetworkQ(make_network(config.learner, saved.task))
        try:
            self._q.load(saved.arrays)
        except RuntimeError as error:
            raise UsageError(f"The weights in {run.path} do not fit {config.learner.network}: {error}") from None
        self.network = self._q.network

    def q_values(self, observations: ArrayLike) -> np.ndarray:
        """float32 [batch, actions] for a batch of observations, or [actions] for one."""
        array = self._checked(observations)
        batch = array.reshape(-1, *self.task.shape)
        values = np.empty((len(batch), self.task.actions), np.float32)
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            values[start : start + _ROWS_AT_ONCE] = self._q.q_values(batch[start : start + _ROWS_AT_ONCE])
        return values[0] if array.shape == self.task.shape else values

    def act(self, observations: ArrayLike) -> Any:
        """The greedy action, as the environment takes it: an int for one observation, an array for a batch."""
        actions = self.q_values(observations).argmax(-1) + self.task.first_action
        return actions if actions.ndim else int(actions)

    def make_env(self, render_mode: str | None = None) -> gym.Env:
        """The environment, with exactly the preprocessing that the agent was trained with."""
        self.check_env_code()
        return envs.make_env(self.config.env, render_mode)

    def check_env_code(self) -> None:
        usercode.refuse_code_from(self.run.path, [self.config.env.id, *(w.name for w in self.config.env.wrappers)])

    def _checked(self, observations: ArrayLike) -> np.ndarray:
        task, space = self.task, self.task.observations
        try:
            array = np.asarray(observations)
        except ValueError:
            raise UsageError("Observations should form an array. Did you pass all that env.reset() returns?") from None
        if task.shape not in (array.shape, array.shape[1:]):
            raise UsageError(f"Observations should have shape {task.shape}, or be a batch of those, not {array.shape}.")
        if isinstance(space, gym.spaces.Discrete):
            if array.dtype.kind not in "iu" or ((array < space.start) | (array >= space.start + space.n)).any():
                raise UsageError(f"Observations should be integers in {space}, not {array.dtype} {array}.")
        elif task.images and task.dtype == np.uint8 and array.dtype not in (np.uint8, np.bool_):
            raise UsageError(f"Observations should have dtype uint8, as the environment gives them, not {array.dtype}.")
        elif array.dtype.kind not in "biuf":
            raise UsageError(f"Observations should have a real dtype, not {array.dtype}.")
        if array.dtype.kind == "f" and not (np.abs(array) <= np.finfo(np.float32).max).all():
            raise UsageError("Observations should be finite.")
        cast = array.astype(task.dtype, copy=False)
        if task.dtype == np.uint8 and cast is not array and (cast != array).any():
            raise UsageError("Observations should be whole numbers from 0 to 255.")
        return cast


def load(
    run: str | os.PathLike[str], *, env: Callable[..., Any] | None = None, network: Callable[..., Any] | None = None
) -> Agent:
    """The agent last saved in a run folder.

    `env` and `network` stand in for code that the run cannot name, such as a class defined in another notebook.
    """
    folder = Run(run)
    config = folder.config
    if not folder.weights_path.exists():
        raise UsageError(f"{run} has no saved weights yet.")
    if env:
        config = config.replace(env=config.env.replace(id=usercode.name_of(env)))
    if network:
        config = config.replace(learner=config.learner.replace(network=usercode.name_of(network)))
    return Agent(folder, config, weights.load(folder.weights_path))
