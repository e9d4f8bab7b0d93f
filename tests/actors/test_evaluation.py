import gymnasium as gym
import numpy as np
import pytest
from helpers import config_of

from qfleet.actors.evaluation import play_games


def first_action(observations):
    return np.eye(4, dtype=np.float32)[np.zeros(len(observations), int)]


@pytest.mark.parametrize("max_envs", [1, 2, 3, 4, 6, 12, 24])
def test_short_games_are_not_favoured(max_envs):
    """Short games score 0 and long ones 100. They alternate in each environment, and so do the environments' starts."""
    made = []

    class Alternating(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(4)

        def __init__(self):
            self.long = len(made) % 2
            made.append(self)

        def reset(self, *, seed=None, options=None):
            self.long, self.steps = not self.long, 0
            return 0, {}

        def step(self, action):
            self.steps += 1
            return 0, 2.0 * self.long, self.steps == (50 if self.long else 2), False, {}

    games = play_games(first_action, config_of(env={"id": Alternating}).env, 24, 0.0, 0, max_envs)
    assert len(games) == 24
    assert np.mean([game.score for game in games]) == 50


def test_a_policy_that_never_fires_on_breakout_returns_with_its_games_cut():
    games = play_games(first_action, config_of(env={"id": "breakout", "max_steps": 300}).env, 2, 0.0, 0)
    assert [(game.length, game.truncated) for game in games] == [(300, True)] * 2
