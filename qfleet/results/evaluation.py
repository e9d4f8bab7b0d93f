"""`qfleet.evaluate`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from qfleet.actors.envs.atari import FRAMES_PER_STEP, GAME_CAP_STEPS
from qfleet.actors.evaluation import play_games
from qfleet.agent import Agent, load
from qfleet.common.errors import UsageError, blame, unknown
from qfleet.common.settings import checked_count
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


def evaluate(
    run: str | os.PathLike[str] | Agent,
    *,
    episodes: int | str = 30,
    protocol: str | None = None,
    epsilon: float | None = None,
    seed: int = 0,
    on_game: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    """Play whole games with a run's last weights, by default at epsilon 0.001 under the run's own protocol."""
    episodes, seed = checked_count("episodes", episodes), checked_count("seed", seed, least=0)
    if epsilon is not None and not 0 <= epsilon <= 1:
        raise UsageError(f"epsilon = {epsilon}: should be from 0 to 1.")
    if protocol not in (None, *_PROTOCOLS):
        raise UsageError(unknown("protocol", str(protocol), _PROTOCOLS))
    agent = run if isinstance(run, Agent) else load(run)
    agent.check_env_code()
    env = agent.config.env
    if protocol and not env.protocol:
        raise UsageError(f"Protocols apply only to Atari games, not to {env.id}.")
    protocol, nature = protocol or env.protocol, protocol == "nature"
    cap_steps = _NATURE_CAP_STEPS if nature else env.max_steps or GAME_CAP_STEPS
    epsilon = epsilon if epsilon is not None else _NATURE_EPSILON if nature else _EPSILON
    env = env.replace(protocol="noop" if nature else protocol, max_steps=cap_steps)
    with blame("Evaluation"):
        games = play_games(agent.q_values, env, episodes, epsilon, seed, on_game=lambda done: on_game(done, episodes))
    scores = [game.score for game in games]
    return Evaluation(
        scores=scores,
        mean=fmean(scores),
        human_normalised=human_normalised(env.id, fmean(scores)),
        lengths=[game.length for game in games],
        cut_games=sum(game.truncated for game in games),
        env=env.id,
        preset=agent.config.preset,
        protocol=protocol,
        epsilon=epsilon,
        cap_steps=cap_steps,
        checkpoint_steps=agent.steps,
        seed=seed,
    )
