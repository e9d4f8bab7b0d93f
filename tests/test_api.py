import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scripted
import torch

import qfleet
from qfleet import sizing
from qfleet.planning import make_plan

QUICK = {"replay": {"min_size": 32, "ratio": 1}, "actors.envs": 2, "learner.batch_size": 8}


def train(env, settings=None, **arguments):
    arguments = {"steps": 64, "in_process": True, "progress": False} | arguments
    return qfleet.train(env, settings=QUICK | (settings or {}), **arguments)


def test_cartpole_is_learnt_and_beats_random_play():
    run = qfleet.train("CartPole-v1", target_score=200, steps="40k", in_process=True, progress=False, device="cpu")
    assert run.status["reason"] == "target_score"
    assert qfleet.evaluate(run, episodes=10).mean > 150 > 50 > qfleet.evaluate(run, episodes=10, epsilon=1).mean


def test_taxi_is_solved():
    run = qfleet.train("Taxi-v4", steps="100k", in_process=True, progress=False, device="cpu")
    assert qfleet.evaluate(run, episodes=100).mean > 7  # the best policy averages about 8


def test_in_one_process_a_seed_repeats_exactly_and_leaves_torch_as_it_was():
    def result(seed):
        settings = {"replay.priority_exponent": 0.5}
        run = train(
            "CartPole-v1", settings, network=scripted.Normed, seed=seed, steps=900, actors=2, shards=2, device="cpu"
        )
        return run.weights_path.read_bytes(), run.episodes.drop("seconds").rows()

    before = torch.get_rng_state(), torch.get_num_threads()
    first = result(0)
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]
    torch.rand(1)
    assert result(0) == first != result(1)


def test_no_two_environments_share_a_seed_within_or_between_runs():
    seen = []
    for seed in (0, 1):
        scripted.LOG.clear()
        train(scripted.Scripted, {"actors.envs": 16}, preset="control", seed=seed, actors=3, steps=3200)
        seen.append({row["place"][0] for row in scripted.LOG[-3200:]})
    assert len(seen[0] | seen[1]) == 2 * 3 * 16


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("name", sorted(set(scripted.Spaces.SPACES) - {"sequence"}))
def test_every_kind_of_observation_trains_loads_and_acts(name, stack):
    agent = qfleet.load(train(scripted.Spaces, {"env.kwargs.name": name, "env.stack": stack}))
    images = name in ("colour", "channels_first", "grey", "tiny_bool", "float_image")
    preset = "fast" if images else "tabular" if (name, stack) == ("discrete", 1) else "control"
    assert (agent.config.preset, agent.config.env.clip_rewards) == (preset, False)
    env = agent.make_env()
    observations = [env.reset()[0], env.step(0)[0]]
    values = agent.q_values(observations)
    assert (values.shape, values.dtype, agent.updates) == ((2, 3), np.float32, 4)
    assert agent.act(observations).tolist() == [agent.act(one) for one in observations] == values.argmax(1).tolist()


def test_actor_learner_and_evaluation_feed_the_network_the_same_bytes():
    seen = []

    class Watching(scripted.Constant):
        def forward(self, observations):
            seen.append({tuple(frame and frame[2] for frame in map(scripted.spelt, o)) for o in observations.numpy()})
            return super().forward(observations)

    run = train(
        scripted.Scripted, {"env.stack": 3, "env.kwargs.lengths": [3]}, network=Watching, steps=2000, device="cpu"
    )
    acted_on = {(None, None, 0), (None, 0, 1), (0, 1, 2)}
    assert set().union(*seen) == acted_on | {(1, 2, 3)}
    seen.clear()
    qfleet.evaluate(run, episodes=4)
    assert set().union(*seen) == acted_on


def test_observations_are_checked():
    pong, cartpole, chain = (qfleet.load(train(env, steps=2)) for env in ("pong", "CartPole-v1", scripted.Chain))
    assert pong.q_values(np.zeros((600, 4, 84, 84), np.uint8)).shape == (600, 6)
    assert pong.q_values(np.zeros((0, 4, 84, 84), np.uint8)).shape == (0, 6)
    assert cartpole.act([0, 0, 1, 0]) == cartpole.act(np.array([0, 0, 1, 0], np.float16))
    assert chain.act(10) in (-1, 0)
    for agent, observations, message in [
        (pong, np.zeros((84, 84, 4), np.uint8), "shape"),
        (pong, np.zeros((4, 84, 84), np.float32), "uint8"),
        (cartpole, [0, 0, np.nan, 0], "finite"),
        (cartpole, list("abcd"), "real dtype"),
        (chain, 3, "integers in"),
    ]:
        with pytest.raises(qfleet.UsageError, match=message):
            agent.act(observations)


def test_evaluation_repeats_by_seed_and_caps_a_task_that_has_no_limit(monkeypatch):
    run = train("CartPole-v1")
    first, again, other = (qfleet.evaluate(run, episodes=5, epsilon=0.5, seed=seed).scores for seed in (1, 1, 2))
    assert first == again != other
    monkeypatch.setattr("qfleet.results.evaluation.GAME_CAP_STEPS", 40)
    assert qfleet.evaluate(train(scripted.Spaces, {"env.kwargs.name": "float64"}), episodes=2).lengths == [40, 40]


def test_lazy_layers_work():
    run = train("CartPole-v1", network=lambda space, actions: torch.nn.LazyLinear(actions))
    assert qfleet.load(run).network.weight.shape == (2, 4)


def test_a_divergence_on_the_last_update_is_not_saved():
    with pytest.raises(qfleet.RunFailed, match="Q is not finite after update 1"):
        train("CartPole-v1", {"learner.learning_rate": 1e30}, steps=40, run="run")
    assert np.isfinite(qfleet.load("run").q_values([0, 0, 0, 0])).all()


def test_a_runs_config_used_for_another_task_gets_a_warning(capsys):
    first = train("Acrobot-v1")
    assert first.episodes["score"].to_list() == []
    train("CartPole-v1", config=first.config, progress=True)
    assert "Warning: The config has env.id = Acrobot-v1" in capsys.readouterr().err


def test_loading_needs_no_ray():
    code = "import sys, qfleet; qfleet.evaluate(sys.argv[1], episodes=1); assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, train("CartPole-v1")], check=True)


def test_code_is_never_imported_from_a_run_folder(monkeypatch):
    run = train("CartPole-v1", network=scripted.Constant)
    run.config_path.write_text(run.config_path.read_text().replace("scripted:", "planted:"))
    (run.path / "planted.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(run.path)
    monkeypatch.syspath_prepend(os.curdir)
    with pytest.raises(qfleet.UsageError, match="from the run folder"):
        qfleet.load(".")
    done = subprocess.run([sys.executable, "-P", "-m", "qfleet", "eval", "."], capture_output=True, text=True)
    assert done.returncode == 2 and "Cannot import 'planted'" in done.stderr
    assert not Path("ran").exists()
    assert qfleet.load(".", network=scripted.Constant).updates == 4


def test_a_budget_of_time_or_games_replaces_the_default_one():
    def steps(**budget):
        return make_plan({"env.id": "CartPole-v1"} | {f"budget.{k}": v for k, v in budget.items()}).config.budget.steps

    assert (steps(minutes=600), steps(episodes=9), steps(target_score=1)) == (None, None, 500_000)


@pytest.mark.parametrize(
    ("cores", "on_gpu", "due"),
    [(1, False, (1, 2, 1)), (2, False, (1, 2, 1)), (16, False, (4, 2, 8)), (16, True, (11, 2, 3))],
)
def test_a_run_is_sized_from_the_cores(cores, on_gpu, due, monkeypatch):
    plan = make_plan({"env.id": "pong", "actors.envs": 4})
    config = plan.config
    unplaced = config.replace(
        actors=config.actors.replace(count=None),
        replay=config.replay.replace(shards=None),
        learner=config.learner.replace(threads=None),
    )
    monkeypatch.setattr(sizing, "usable_cores", lambda: cores)
    placed = sizing.place(unplaced, plan.task, on_gpu, 2.5e-4)
    assert (placed.actors.count, placed.replay.shards, placed.learner.threads) == due


def test_a_slow_environment_gets_more_actors(monkeypatch):
    monkeypatch.setattr(sizing, "usable_cores", lambda: 6)
    slow = {"env.id": "scripted:Scripted", "env.kwargs.sleep": 0.01}
    assert [make_plan(settings).config.actors.count for settings in (slow, {"env.id": "CartPole-v1"})] == [6, 1]


@pytest.mark.parametrize(("env", "limit"), [("enduro", 2000), ("pong", 250), ("CartPole-v1", 80)])
def test_the_replay_is_small_and_near_its_estimate(env, limit):
    settings = {"env.id": env, "replay.capacity": 1500, "replay.min_size": 1500, "replay.ratio": 0.001}
    last = train(env, settings, steps=2000).status["metrics"]
    assert last["replay_size"] == 1500 and last["replay_bytes"] < limit * 1500
    assert 0.5 < make_plan(settings).memory.replay_bytes / last["replay_bytes"] < 2
