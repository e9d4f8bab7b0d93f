"""From raw rewards and flags to n-step returns: the one place where clipping, gamma and n are applied."""

from typing import NamedTuple, Self

import numba
import numpy as np

from qfleet.common.chunk import LIFE_LOST, TERMINATED
from qfleet.common.config import Config


class ReturnRule(NamedTuple):
    n_step: int
    gamma: float
    clip_rewards: bool
    ending_flags: int  # a step with any of these flags does not bootstrap

    @classmethod
    def of(cls, config: Config) -> Self:
        """With the last gamma, and the longest n that the run uses, which is what a chunk must allow for."""
        endings = TERMINATED | (LIFE_LOST if config.env.life_loss_ends_return else 0)
        return cls(config.learner.longest_n_step, float(config.learner.gamma), bool(config.env.clip_rewards), endings)

    def at_update(self, config: Config, update: int) -> Self:
        """n and 1 - gamma move geometrically from their starts, as in Schwarzer et al. (2023), until a late n."""
        learner = config.learner
        left = max(0.0, 1 - update * learner.batch_size / config.replay.ratio / learner.anneal_steps)
        n_step = learner.n_step ** (1 - left) * (learner.n_step_start or learner.n_step) ** left
        if learner.n_step_late and update >= learner.late_updates:
            n_step = learner.n_step_late
        if learner.gamma_start is None or not left:
            return self._replace(n_step=round(n_step))
        gamma = 1 - (1 - learner.gamma) ** (1 - left) * (1 - learner.gamma_start) ** left
        return self._replace(n_step=round(n_step), gamma=gamma)


@numba.njit(cache=True, nogil=True)
def n_step_return(rewards: np.ndarray, flags: np.ndarray, start: int, rule: ReturnRule) -> tuple[float, float, int]:
    """The discounted sum of up to n rewards from `start`, the discount for what follows, and the step that follows.

    The arrays are one chunk's, so they stop at a time limit, which therefore bootstraps from its last observation.
    """
    total, discount, step = 0.0, 1.0, start
    while step < min(start + rule.n_step, len(rewards)):
        reward = np.float64(rewards[step])
        total += discount * (min(1.0, max(-1.0, reward)) if rule.clip_rewards else reward)
        discount *= rule.gamma
        step += 1
        if flags[step - 1] & rule.ending_flags:
            return total, 0.0, step
    return total, discount, step
