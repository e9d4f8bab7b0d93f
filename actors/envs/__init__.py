"""Environments, made from settings: one at a time, or many in step."""

import gymnasium as gym
import numpy as np

from qfleet.actors.envs import atari, gymnasium_adapter, names
from qfleet.actors.envs.base import Envs
from qfleet.common.config import EnvConfig


def make_envs(config: EnvConfig, count: int, rng: np.random.Generator) -> Envs:
    """`count` environments, each at the start of a game and with a seed of its own from `rng`."""
    seeds = rng.integers(2**31, size=count)
    if names.is_atari(config.id):
        return atari.AtariEnvs(config, seeds)
    return gymnasium_adapter.GymnasiumEnvs(config, seeds)


def make_env(config: EnvConfig, render_mode: str | None = None) -> gym.Env:
    """One Gymnasium environment with the preprocessing that `make_envs` has."""
    return (atari if names.is_atari(config.id) else gymnasium_adapter).make_env(config, render_mode)
