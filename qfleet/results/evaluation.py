"""`qfleet.evaluate`."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from qfleet.actors.envs import make_envs, names
from qfleet.actors.envs.atari import FRAMES_PER_STEP, GAME_CAP_STEPS
from qfleet.actors.evaluation import play_games
from qfleet.agent import Agent, load
from qfleet.common import seeds
from qfleet.common.config import EnvConfig
from qfleet.common.errors import UsageError, blame, unknown
from qfleet.common.settings import checked_count, checked_share, flatten, to_config
from qfleet.results.reference import human_normalised

_EPSILON = 0.001
_NATURE_EPSILON, _NATURE_CAP_STEPS = 0.05, 18_000 // FRAMES_PER_STEP
_PROTOCOLS = ("noop", "sticky", "nature")


@dataclass(frozen=True)
class Evaluation:
    """Scores are the games' own: unclipped, over all lives."""

    scores: list[float]
    mean: float
    human_normalised: float | None  # 1 is the human tester's score
    lengths: list[int]
    cut_games: int  # ended by the cap, with their scores so far
    env: str
    preset: str
    protocol: str | None
    epsilon: float
    cap_steps: int
    checkpoint_steps: int
    seed: int


def _arena(agent: Agent, env: Any) -> tuple[EnvConfig, Callable[[np.ndarray], np.ndarray]]:
    """Where to play, and the agent's Q-values for the actions there."""
    own = agent.config.env
    if env is None:
        agent.check_env_code()
        return own, agent.q_values
    with blame("The environment"):
        named = to_config(flatten({"env.id": env})).env
        other = names.resolve(named, own.protocol)
        if bool(other.protocol) == bool(own.protocol):  # the agent needs its own preprocessing
            agent.check_wrappers_code()
            other = other.replace(stack=own.stack or 1, wrappers=own.wrappers, full_action_space=own.full_action_space)
        with contextlib.closing(make_envs(other, 1, seeds.stream(0, "trial"))) as envs:
            return other, agent.q_values_in(envs.task)


def evaluate(
    run: str | os.PathLike[str] | Agent,
    *,
    episodes: int | str = 30,
    protocol: str | None = None,
    epsilon: float | None = None,
    env: str | Callable[..., Any] | None = None,
    checkpoint: str | int = "last",
    seed: int = 0,
    on_game: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    """Play whole games with a run's weights, by default at epsilon 0.001 under the run's own protocol."""
    episodes, seed = checked_count("episodes", episodes), checked_count("seed", seed, least=0)
    epsilon = None if epsilon is None else checked_share("epsilon", epsilon)
    if protocol not in (None, *_PROTOCOLS):
        raise UsageError(unknown("protocol", str(protocol), _PROTOCOLS))
    agent = run if isinstance(run, Agent) else load(run, checkpoint=checkpoint)
    where, q_values = _arena(agent, env)
    if protocol and not where.protocol:
        raise UsageError(f"Protocols apply only to Atari games, not to {where.id}.")
    protocol, nature = protocol or where.protocol, protocol == "nature"
    cap_steps = _NATURE_CAP_STEPS if nature else where.max_steps or GAME_CAP_STEPS
    epsilon = epsilon if epsilon is not None else _NATURE_EPSILON if nature else _EPSILON
    where = where.replace(protocol="noop" if nature else protocol, max_steps=cap_steps)
    with blame("Evaluation"):
        games = play_games(q_values, where, episodes, epsilon, seed, on_game=lambda done: on_game(done, episodes))
    scores = [game.score for game in games]
    return Evaluation(
        scores=scores,
        mean=fmean(scores),
        human_normalised=human_normalised(where.id, fmean(scores)),
        lengths=[game.length for game in games],
        cut_games=sum(game.truncated for game in games),
        env=where.id,
        preset=agent.config.preset,
        protocol=protocol,
        epsilon=epsilon,
        cap_steps=cap_steps,
        checkpoint_steps=agent.steps,
        seed=seed,
    )
