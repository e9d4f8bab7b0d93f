import numpy as np
import pytest

from qfleet.actors.exploration import epsilon_greedy, epsilons
from qfleet.common.config import ExplorationConfig


def at(steps, **config):
    return epsilons(ExplorationConfig(**config), steps, 100, np.arange(1), 1)[0]


def test_the_schedule_falls_from_the_end_of_the_warm_up():
    found = [at(steps, epsilon_end=0.1, decay_steps=1000) for steps in (0, 100, 600, 1100, 10**9)]
    assert found == pytest.approx([1, 1, 0.55, 0.1, 0.1])


def test_the_tail_holds_epsilon_up():
    assert [at(steps, decay_steps=0, tail_steps=50) for steps in (10, 1000, 10**6)] == pytest.approx([1, 0.05, 0.01])


def test_the_ladder_is_ape_xs():
    ladder = ExplorationConfig(rule="ladder")
    np.testing.assert_allclose(epsilons(ladder, 0, 0, np.arange(8), 8), 0.4 ** np.arange(1, 9))
    assert epsilons(ladder, 0, 0, np.arange(1), 1) == [0.4]


def test_each_environment_flips_its_own_coin():
    rng, q_values = np.random.default_rng(0), np.tile([1.0, 0, 0, 0], (3, 1))
    off_greedy = np.array([epsilon_greedy(q_values, np.array([0, 0.4, 0.4]), rng) != 0 for _ in range(5000)])
    np.testing.assert_allclose(off_greedy.mean(0), [0, 0.3, 0.3], atol=0.02)
    assert abs(np.corrcoef(off_greedy[:, 1:].T)[0, 1]) < 0.05
