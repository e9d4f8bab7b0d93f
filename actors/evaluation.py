"""Plays whole games to measure a Q-function."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from qfleet.actors.envs import make_envs
from qfleet.actors.envs.base import Outcome, Scoreboard
from qfleet.actors.exploration import epsilon_greedy
from qfleet.common import seeds
from qfleet.common.config import EnvConfig
from qfleet.common.messages import Game


def play_games(
    q_values: Callable[[np.ndarray], np.ndarray],
    env: EnvConfig,
    episodes: int,
    epsilon: float,
    seed: int,
    max_envs: int = 16,
    on_game: Callable[[int], None] = lambda done: None,
    on_step: Callable[[np.ndarray, np.ndarray, np.ndarray, Outcome], None] | None = None,
) -> list[Game]:
    """Play `episodes` games, and tell `on_game` how many are done. `on_step` is told, for each environment, the number
    of its game or -1 if that does not count, the observation, the action and the outcome.

    Each environment's number of games is fixed beforehand. Taking the first to finish would favour short games.
    """
    count = math.ceil(episodes / math.ceil(episodes / max_envs))
    quotas = [len(range(index, episodes, count)) for index in range(count)]
    played: list[list[Game]] = [[] for _ in range(count)]
    rng, scoreboard, steps = seeds.stream(seed, "evaluation"), Scoreboard(count), 0
    with contextlib.closing(make_envs(env, count, rng)) as envs:
        while sum(map(len, played)) < episodes:
            observations = envs.observations
            actions = epsilon_greedy(q_values(observations), epsilon, rng)
            outcome = envs.step(actions)
            if on_step:
                numbers = np.arange(count) + count * np.array([len(games) for games in played])
                on_step(np.where(numbers < episodes, numbers, -1), observations, actions, outcome)
            steps += count
            for index, score, length, cut in scoreboard.record(outcome):
                if len(played[index]) < quotas[index]:
                    played[index].append(Game(score, length, cut, steps))
                    on_game(sum(map(len, played)))
    return [game for games in played for game in games]
