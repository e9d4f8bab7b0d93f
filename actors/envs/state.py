"""The state of a Gymnasium environment with its wrappers, for those that can give it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from qfleet.actors.envs.wrappers import AsArrays, CheckedCalls

_STATELESS = (CheckedCalls, AsArrays, wrappers.OrderEnforcing, wrappers.FlattenObservation)
_KNOWN = (*_STATELESS, wrappers.TimeLimit, wrappers.FrameStackObservation)


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def can_save(env: gym.Env) -> bool:
    return all(
        type(layer) in _KNOWN or (hasattr(layer, "checkpoint_state") and hasattr(layer, "restore_state"))
        for layer in _layers(env)
    )


def save(env: gym.Env) -> list[Any]:
    states: list[Any] = [env.np_random.bit_generator.state]
    for layer in _layers(env):
        if type(layer) is wrappers.TimeLimit:
            states.append(layer._elapsed_steps)
        elif type(layer) is wrappers.FrameStackObservation:
            states.append(list(layer.obs_queue))
        else:
            states.append(None if type(layer) in _STATELESS else layer.checkpoint_state())
    return states


def restore(env: gym.Env, states: list[Any]) -> None:
    """`env` has been reset."""
    for layer, state in zip(_layers(env), states[1:], strict=True):
        if type(layer) is wrappers.TimeLimit:
            layer._elapsed_steps = state
        elif type(layer) is wrappers.FrameStackObservation:
            layer.obs_queue.extend(state)
        elif type(layer) not in _STATELESS:
            layer.restore_state(state)
    env.np_random.bit_generator.state = states[0]
