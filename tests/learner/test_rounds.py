"""Online learning, batch replay and fitted Q iteration, against answers that are known."""

import numpy as np
import pytest
import scripted
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import qfleet
from qfleet.common.lookups import Tiles
from qfleet.planning import make_plan

SGD = {"learner.optimiser": "sgd", "learner.learning_rate": 0.02}  # Adam keeps moving at the answer
RANDOM_PLAY = {"learner.gamma": 0.9, "exploration.epsilon_end": 1, "env.max_steps": 8}


def train(env, preset, settings=None, **arguments):
    arguments = {"in_process": True, "progress": False} | arguments
    return qfleet.train(env, preset=preset, settings=RANDOM_PLAY | (settings or {}), **arguments)


@pytest.mark.parametrize(
    ("preset", "network", "settings", "steps"),
    [
        ("online", "table", {}, 1500),
        ("online", "tiles", {"learner.learning_rate": 0.25}, 1500),
        ("online", "mlp", {"learner.optimiser": "sgd", "learner.learning_rate": 0.01}, 4000),
        ("batch-replay", "table", {}, 150),
        ("batch-replay", "tiles", {"rounds.reset": True}, 150),
        ("batch-replay", "mlp", SGD, 250),
        ("fqi", "table", {}, 150),
        ("fqi", "tiles", {"rounds.fits": 15}, 150),
        ("fqi", "mlp", {"rounds.episodes": 100}, 150),
        ("fqi", "trees", {}, 150),
        ("fqi", "neighbours", {}, 150),
        ("fqi", "DecisionTreeRegressor", {}, 150),
        ("fqi", "sklearn.gaussian_process:GaussianProcessRegressor", {}, 150),
    ],
)
def test_every_method_and_q_function_comes_within_a_hundredth_of_the_exact_q(preset, network, settings, steps):
    env, states = (
        (scripted.Chain, np.arange(10, 14)) if network == "table" else (scripted.Corridor, [[10], [11], [12], [13]])
    )
    agent = qfleet.load(train(env, preset, settings, network=network, steps=steps))
    np.testing.assert_allclose(agent.q_values(states), scripted.Chain.exact_q(0.9), rtol=0.01)


@pytest.mark.parametrize("steps", [1, 2, 37, 400])
def test_online_is_textbook_q_learning_step_for_step(steps):
    """Play is greedy, so each action also shows the Q that the actor had."""
    scripted.LOG.clear()
    settings = {"env.wrappers": ["scripted:Logged"], "exploration": {"epsilon_start": 0, "epsilon_end": 0}}
    run = train(
        "CliffWalking-v1", "online", settings | {"learner.learning_rate": 0.5, "learner.gamma": 0.5}, steps=steps
    )
    q = np.zeros((48, 4), np.float32)
    for state, action, reward, later, terminated, _ in scripted.LOG[-steps:]:
        assert q[state, action] >= q[state].max() - 1e-5
        q[state, action] += 0.5 * (reward + (0 if terminated else 0.5 * q[later].max()) - q[state, action])
    np.testing.assert_allclose(qfleet.load(run).q_values(np.arange(48)), q, rtol=1e-6)
    assert run.status["metrics"]["updates"] == run.status["metrics"]["steps"] == steps


@pytest.mark.parametrize("network", ["mlp", "tiles", "trees", scripted.Normed])
def test_q_starts_from_zero(network):
    run = train("CartPole-v1", "fqi", {"replay.min_size": 1000}, network=network, steps=10)
    assert not qfleet.load(run).q_values(np.ones((2, 4))).any()


def test_the_dials_count_what_they_say():
    settings = {"rounds": {"steps": 30, "fits": 4, "updates": 3}, "actors.envs": 3, "learner.batch_size": 5}
    last = (run := train("CartPole-v1", "batch-replay", settings, steps=99)).status["metrics"]
    assert (last["steps"], last["replay_size"], last["rounds"], last["updates"], last["samples"]) == (
        99,
        99,
        4,
        48,
        240,
    )
    assert run.fits.select("round", "fit").rows() == [(r, f) for r in range(1, 5) for f in range(1, 5)]


@pytest.mark.parametrize("network", ["table", "trees"])
@pytest.mark.parametrize(("reset", "rounds", "horizon"), [(True, 1, 3), (True, 4, 3), (False, 4, 12)])
def test_with_gamma_one_the_fits_are_the_horizon(network, reset, rounds, horizon):
    class Endless(scripted.Chain):
        def step(self, action):
            return 10, 1.0, False, False, {}

    settings = {"learner.gamma": 1, "rounds": {"episodes": 5, "fits": 3, "reset": reset}}
    settings |= {"learner.learning_rate": 1} if network == "table" else {}
    run = train(Endless, "fqi", settings, network=network, episodes=5 * rounds)
    np.testing.assert_allclose(qfleet.load(run).q_values(10), horizon, rtol=1e-5)


def test_batch_replay_draws_evenly_from_all_the_data_whether_it_takes_all_or_a_sample():
    seen = []

    def loss(online, target, batch):
        seen.append([scripted.spelt(image)[2] for image in batch.observations.numpy()])
        return scripted.still_loss(online, target, batch)

    for size, fits in ((500, 20), (590, 1)):
        settings = {"env": {"kwargs.lengths": [999], "max_steps": 999}, "rounds": {"steps": 200, "fits": fits}}
        settings |= {"learner.batch_size": size, "replay.chunk_steps": 1}
        train(scripted.Scripted, "batch-replay", settings, network=scripted.Constant, loss=loss, steps=600, shards=2)
        last_round = np.concatenate(seen[-fits:])
        np.testing.assert_allclose(
            np.bincount(last_round // 200) / len(last_round), [1 / 3] * 3, atol=1.5 / len(last_round) ** 0.5
        )


@pytest.mark.parametrize("preset", ["online", "batch-replay", "fast"])
def test_boltzmann_plays_atari_with_every_kind_of_loop(preset):
    settings = {"exploration.rule": "boltzmann", "replay.min_size": 1, "actors.envs": 1, "learner.batch_size": 2}
    settings |= {"rounds.fits": 2} if preset == "batch-replay" else {}
    last = train("pong", preset, settings, steps=48, device="cpu").status["metrics"]
    assert last["updates"] > 0 and last["epsilon"] is None and 0.9 < last["temperature"] <= 1


def test_an_actors_boltzmann_shares_are_the_softmax_of_its_q():
    scripted.LOG.clear()
    rule = {"rule": "boltzmann", "temperature_start": 0.25, "temperature_end": 0.25}
    settings = {"exploration": rule, "replay.min_size": 1, "replay.ratio": 0.1}
    train(scripted.Scripted, "control", settings, network=scripted.Constant, loss=scripted.still_loss, steps=20_000)
    shares = np.bincount([row["action"] for row in scripted.LOG[-8000:]]) / 8000
    np.testing.assert_allclose(shares, np.exp([2, 0, 0, 0]) / np.exp([2, 0, 0, 0]).sum(), atol=0.02)


def test_gradient_steps_that_diverge_are_stopped_and_the_last_round_is_kept():
    with pytest.raises(qfleet.RunFailed, match=r"diverged: Q reached .* lower learner\.learning_rate"):
        train(scripted.Chain, "online", {"learner.learning_rate": 5}, steps=5000, run="run")
    assert np.isfinite(qfleet.load("run").q_values(np.arange(10, 14))).all()


@given(features=st.integers(1, 4), tilings=st.sampled_from([1, 4, 16]), joint=st.booleans(), seed=st.integers(0, 99))
def test_a_step_on_tiles_moves_q_by_the_learning_rate_there_and_less_farther_off(features, tilings, joint, seed):
    tiles = Tiles(Box(-3, 7, (features,)), 2, tilings=tilings, tiles=5, joint=joint)  # a tile is 2 wide
    tiles.averaged = True
    point = torch.from_numpy(np.random.default_rng(seed).uniform(-3, 4, (1, features)))
    tiles(point.expand(3, -1))[:, 1].mean().backward()
    tiles.values.data += tiles.values.grad
    here, near, far = (tiles(point + shift)[0].tolist() for shift in (0, 1, 2.01))
    assert here == pytest.approx([0, 1]) and far == [0, 0]
    if not joint and tilings > 1:
        assert near == pytest.approx([0, 0.5], abs=1e-5)


def test_tiles_take_any_value_of_a_feature_without_bounds():
    tiles = Tiles(Box(-np.inf, np.inf, (2,)), 2)
    tiles.calibrate(torch.tensor([[1000.0, 0], [3000, 1e-3]]))
    places = tiles.rescaled(torch.tensor([[2000, 5e-4], [-1e30, 1e30]]))
    torch.testing.assert_close(places, torch.tensor([[0.5, 0.5], [0, 1]]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner.network": "trees"}, "Use the fqi preset"),
        ({"preset": "online", "learner.network": "trees"}, "Use the fqi preset"),
        ({"rounds.fits": 5}, "rounds.fits needs rounds"),
        ({"preset": "fqi", "replay.ratio": 3}, "replay.ratio is for DQN"),
        ({"preset": "fqi", "learner.learning_rate": 3.0}, "trees takes none"),
        ({"preset": "fqi", "actors.envs": 4}, "one environment"),
        ({"preset": "fqi", "rounds.steps": 4, "rounds.episodes": 4}, "not both"),
        ({"preset": "fqi", "learner.network": "tree"}, "Did you mean 'trees'"),
        ({"preset": "fqi", "learner.network_kwargs.trees": 0}, "at least 1"),
        ({"preset": "fqi", "learner.network": "Ridge", "learner.network_kwargs.alfa": 1}, "alfa"),
        ({"preset": "fqi", "env.id": "pong", "learner.network": "trees"}, "not images"),
        ({"preset": "online", "learner.network_kwargs.tiles": [3]}, "a list of 4"),
        ({"preset": "online", "learner.network_kwargs": {"tiles": 100, "joint": True}}, "the limit is"),
    ],
)
def test_a_setting_that_does_not_suit_the_method_is_refused(settings, message):
    with pytest.raises(qfleet.UsageError, match=message):
        make_plan(qfleet.common.settings.flatten({"env.id": "CartPole-v1"} | settings))
