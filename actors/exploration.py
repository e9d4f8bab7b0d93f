"""Epsilon-greedy exploration, with a schedule or Ape-X's ladder."""

import numpy as np

from qfleet.common.config import ExplorationConfig


def epsilons(config: ExplorationConfig, steps: int, warm_up_steps: int, envs: np.ndarray, all_envs: int) -> np.ndarray:
    """The epsilon of each of `envs`, numbered among the run's `all_envs`, once the run has played `steps`."""
    if config.rule == "ladder":
        return config.ladder_base ** (1 + config.ladder_exponent * envs / max(all_envs - 1, 1))
    progress = min(1.0, max(0, steps - warm_up_steps) / config.decay_steps) if config.decay_steps else 1.0
    linear = config.epsilon_start + progress * (config.epsilon_end - config.epsilon_start)
    tail = min(config.epsilon_start, config.tail_steps / max(steps, 1))
    return np.full(len(envs), max(linear, tail))


def epsilon_greedy(q_values: np.ndarray, epsilon: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """An action for each row of [envs, actions]. Each row flips its own coin."""
    envs, actions = q_values.shape
    return np.where(rng.random(envs) < epsilon, rng.integers(actions, size=envs), q_values.argmax(1))
