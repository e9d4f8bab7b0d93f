import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scripted

import qfleet
from qfleet.actors.envs import car_on_hill
from qfleet.common.regressors.trees import Trees

STATES = [[10], [11], [12], [13]]


def fit(data, network=None, settings=None, **arguments):
    return qfleet.fit(
        data, network=network, settings={"learner.gamma": 0.9} | (settings or {}), progress=False, **arguments
    )


@pytest.fixture(scope="module")
def chain():
    return qfleet.collect("scripted:ScriptedChain-v0", episodes=60)


@pytest.fixture(scope="module")
def cars():
    return qfleet.collect("car_on_hill", episodes=1200, settings={"env.kwargs.start": "uniform"})


def test_collect_writes_whole_episodes_as_they_were_played():
    scripted.LOG.clear()
    table = qfleet.collect(
        "scripted:ScriptedChain-v0", episodes=40, settings={"env.wrappers": ["scripted:Logged"]}, out="a/t.csv"
    )
    assert table.equals(pl.read_csv("a/t.csv")) and table["episode"].unique().to_list() == list(range(40))
    assert {row[:5] for row in table.rows()} <= {tuple(row[:5]) for row in scripted.LOG}
    for _, game in table.group_by("episode"):
        assert game["obs_0"][1:].to_list() == game["next_obs_0"][:-1].to_list()
        assert (game["terminated"] ^ game["truncated"]).to_list() == [False] * (len(game) - 1) + [True]
        assert game["terminated"][-1] or len(game) == 6
    with pytest.raises(qfleet.UsageError, match="never writes over"):
        qfleet.collect("keepaway", episodes=1, out="a/t.csv")


@pytest.mark.parametrize(
    ("preset", "network"),
    [
        ("fqi", "trees"),
        ("fqi", "neighbours"),
        ("fqi", "table"),
        ("fqi", "ExtraTreesRegressor"),
        ("batch-replay", "tiles"),
    ],
)
def test_a_fit_to_a_table_gives_the_exact_q_and_plays_in_the_environment(chain, preset, network):
    settings = {"learner.network_kwargs.n_estimators": 3} if network[0] == "E" else {"rounds.fits": 400}
    run = fit(chain, network, settings, preset=preset)
    agent, report = qfleet.load(run), run.fit_report
    found = agent.q_values(np.arange(10, 14) if network == "table" else STATES)
    np.testing.assert_allclose(found, scripted.Chain.exact_q(0.9), rtol=0.01)
    assert agent.actions == [-1, 0] and report["converged"] == (preset == "fqi")
    assert report["held_out"]["bellman_error"] < 0.01 and report["held_out"]["episodes"] == 6
    assert report["agreement"] == pytest.approx((chain["action"] == 0).mean())
    assert qfleet.evaluate(run, env="scripted:ScriptedChain-v0", epsilon=0).mean == 1
    assert qfleet.collect("scripted:ScriptedChain-v0", episodes=9, policy=run)["action"].unique().to_list() == [0]


def test_a_long_corridor_with_a_cost_for_each_step_is_exact_with_trees():
    """Far states have equal labels for many fits, and must still get leaves of their own."""
    states = np.arange(150).repeat(2)
    actions = np.tile([-1, 1], 150)
    later = (states + actions).clip(0)
    data = {"obs": states, "action": actions, "reward": -np.ones(300), "next_obs": later, "terminated": later == 150}
    agent = qfleet.load(fit(data, settings={"learner.gamma": 1}, holdout=0))
    np.testing.assert_allclose(agent.q_values(np.arange(150)[:, None])[:, 1], np.arange(-150, 0), rtol=1e-5)


def counter_example():
    """Tsitsiklis and Van Roy (1996), with a reward so that Q leaves 0."""
    return {"obs": [1, 2], "action": [0, 0], "reward": [1, 0], "next_obs": [2, 2], "terminated": [False, False]}


def test_a_linear_fit_diverges_on_the_counter_example_and_is_stopped():
    settings = {"learner.gamma": 0.99, "learner.network_kwargs.fit_intercept": False}
    with pytest.raises(qfleet.RunFailed, match=r"diverged: Q reached .* cannot diverge"):
        fit(counter_example(), "LinearRegression", settings, run="run")
    assert qfleet.Run("run").status["state"] == "failed"


@pytest.mark.parametrize("network", ["trees", "neighbours"])
def test_the_averagers_solve_the_counter_example(network):
    run = fit(counter_example(), network, {"learner.gamma": 0.99})
    np.testing.assert_allclose(qfleet.load(run).q_values([[1], [2]]), [[1], [0]], atol=1e-6)


@pytest.mark.parametrize("network", ["trees", "neighbours"])
def test_the_averagers_stay_bounded_and_contract_once_their_structure_is_fixed(network):
    rng = np.random.default_rng(0)
    data = {
        "obs": rng.normal(size=(400, 3)),
        "next_obs": 3 * rng.normal(size=(400, 3)),
        "action": rng.integers(3, size=400),
    }
    data |= {"reward": rng.uniform(-1, 1, 400), "terminated": np.zeros(400)}
    fits = fit(data, network, {"rounds": {"fits": 60, "tolerance": 0}}, holdout=0).fits
    changes = fits["q_change"].to_numpy()[16:]
    assert fits["largest_q"].max() <= 10 and len(fits) == 60 and (changes[1:] <= 0.9 * changes[:-1] * 1.001).all()


def test_our_descent_of_the_trees_equals_scikit_learns(monkeypatch):
    from sklearn.ensemble import ExtraTreesRegressor

    forests, real = [], ExtraTreesRegressor.fit
    monkeypatch.setattr(ExtraTreesRegressor, "fit", lambda self, *data: forests.append(self) or real(self, *data))
    rng, trees = np.random.default_rng(0), Trees(5, min_split=6)
    inputs, queries = (rng.normal(size=(rows, 3)).astype(np.float32) for rows in (500, 9000))
    labels = np.sin(inputs).sum(1).astype(np.float64)
    trees.prepare(inputs, queries, rng)
    found = trees.fit(labels, True)
    np.testing.assert_allclose(found, forests[0].predict(queries) * labels.std() + labels.mean(), atol=1e-3)
    np.testing.assert_array_equal(trees.predict(queries), found)


@pytest.mark.parametrize("network", ["trees", "neighbours"])
def test_car_on_the_hill_is_learnt_whatever_the_features_scales(cars, network):
    def stretch(observations):
        return observations * [1e-9, 1e6] + [0, 1e12]

    data = {name: cars[name].to_numpy() for name in ("action", "reward", "terminated")}
    data |= {f"{p}obs": stretch(cars[f"{p}obs_0", f"{p}obs_1"].to_numpy()) for p in ("", "next_")}
    agent = qfleet.load(fit(data, network, {"learner.gamma": 0.95}, holdout=0))
    assert car_on_hill.score(lambda observations: agent.act(stretch(observations))) > 0.32


def test_a_noisy_log_with_words_gives_the_right_policy_and_flags_the_rare_action():
    rng = np.random.default_rng(0)
    age, offer = rng.uniform(20, 80, 4000), rng.choice(["wait", "call", "visit"], 4000, p=[0.5, 0.497, 0.003])
    gain = np.where(offer == "call", (age - 50) / 10, np.where(offer == "wait", 0, -9)) + rng.normal(0, 1, 4000)
    log = pl.DataFrame(
        {"Age": age, "noise": rng.normal(size=4000), "offer": offer, "gain": gain, "who": np.arange(4000)}
    )
    run = fit(log, obs="age,noise", action="offer", reward="gain", episode="who", last_row="terminal")
    agent, report = qfleet.load(run), run.fit_report
    assert agent.act({"noise": [0, 0], "AGE": [25, 75]}).tolist() == ["wait", "call"] and agent.act([75, 0]) == "call"
    assert np.mean(agent.act(log) == np.where(age > 50, "call", "wait")) > 0.9
    assert [row["action"] for row in report["actions"] if row["thin"]] == ["visit"]
    assert 0.9 < report["held_out"]["bellman_error"] < 1.2 and 0.45 < report["agreement"] < 0.55


@pytest.mark.parametrize("network", ["trees", "neighbours", "RandomForestRegressor"])
def test_a_fit_repeats_by_seed_and_loads_elsewhere_without_pickle(cars, network):
    settings = {"rounds.fits": 3} | ({"learner.network_kwargs.n_estimators": 4} if network[0] == "R" else {})
    first, again = (fit(cars[:500], network, settings, holdout=0) for _ in range(2))
    assert first.weights_path.read_bytes() == again.weights_path.read_bytes()
    assert {path.suffix for path in first.path.rglob("*") if path.is_file() and path.stat().st_size} <= {
        ".toml",
        ".json",
        ".jsonl",
        ".safetensors",
        ".qfleet",
    }
    later = cars[:500].filter(~pl.col("terminated"))["next_obs_0", "next_obs_1"].to_numpy()
    assert np.abs(qfleet.load(first).q_values(later)).max() == pytest.approx(first.fit_report["largest_q"], rel=0.2)


def test_the_commands_collect_fit_and_evaluate():
    def run(*arguments):
        return subprocess.run([sys.executable, "-m", "qfleet", *arguments], capture_output=True, text=True, check=True)

    assert (
        "gamma=1" in run("collect", "keepaway", "--episodes", "20", "--policy", "scripted", "--out", "t.parquet").stdout
    )
    done = run("fit", "t.parquet", "--run", "run", "--set", "rounds.fits=4")
    assert all(word in done.stdout for word in ("not converged after 4 fits", "Bellman error: ", "Agreement", "Policy"))
    assert "in one process" in done.stderr and "[#####" in done.stderr
    assert len(qfleet.evaluate("run", env="keepaway", episodes=3).scores) == 3
    for env, message in ((None, "--env"), ("CartPole-v1", "shape")):
        with pytest.raises(qfleet.UsageError, match=message):
            qfleet.evaluate("run", env=env)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preset": "online"}, "needs an environment"),
        ({"settings": {"learner.n_step": 3}}, "setting of play"),
        ({"network": "table"}, "whole numbers"),
        ({"network": "Ridg"}, "Unknown learner.network"),
        ({"holdout": 2}, "from 0 to 1"),
    ],
)
def test_a_bad_request_leaves_no_run(cars, arguments, message):
    with pytest.raises(qfleet.UsageError, match=message):
        fit(cars, run="run", **arguments)
    assert not Path("run").exists()


def test_noise_in_the_labels_gets_larger_leaves():
    """The step within an episode is not observed, so its end looks like chance."""
    rng = np.random.default_rng(0)
    x, action = rng.random(3000), rng.choice(["a", "b"], 3000)
    log = pd.DataFrame({"x": x, "y": rng.random(3000), "action": action, "reward": (x > 0.5) == (action == "a")})
    run = fit(log.assign(episode=np.arange(3000) // 5), obs=["y", "x"], last_row="terminal", holdout=0)
    agent = qfleet.load(run)
    assert np.mean(agent.act(log) == np.where(x > 0.5, "a", "b")) > 0.95 and run.fit_report["largest_q"] < 4.5
    assert [agent.act(row) for _, row in log[:20].iterrows()] == agent.act(log[:20]).tolist()


def test_gradient_fits_reach_as_far_as_gamma_does_whatever_the_offset():
    data = {"obs": [1.7e9, 1.7e9 + 1], "action": [0, 0], "reward": [1, 2], "terminated": [0, 0]}
    agent = qfleet.load(
        fit(data | {"next_obs": data["obs"]}, "tiles", {"learner.gamma": 0.96, "learner.batch_size": 8})
    )
    np.testing.assert_allclose(agent.q_values(data), [[25], [50]], rtol=0.01)
