"""One suite of whole runs, on Ray and in one process."""

import itertools
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scripted
import torch
from helpers import assert_transitions, scripted_steps, steps_by_env, stored_chunks
from small_runs import SMALL

import qfleet
from qfleet.common import seeds
from qfleet.learner.limiter import window_steps
from qfleet.runs.checkpoints import Checkpoints


def test_the_learner_is_given_exactly_what_was_played(train, tmp_path):
    script = {"lengths": [3, 40, 7], "endings": ["terminated", "truncated"], "deaths": [5], "rewards": [7, 0.5, -3]}
    settings = {
        "env": {"stack": 4, "clip_rewards": True, "life_loss_ends_return": True},
        "replay": {"priority_exponent": 0.6, "ratio": 4},
        "learner": {"n_step": 3, "gamma": 0.9, "network_kwargs": {"log": str(tmp_path)}},
    }
    code = {"network": scripted.Recording, "loss": scripted.recording_loss}
    run = train(script | {"log": str(tmp_path)}, settings, actors=2, shards=3, steps=3000, **code)
    played = [row for rows in steps_by_env(tmp_path).values() for row in rows]
    rows = [row for batch in scripted.read(tmp_path, "batches") for row in batch]
    places = assert_transitions(rows, played, stack=4, n=3, gamma=0.9, clip=True, life_ends=True)
    last = run.metrics.row(-1, named=True)
    assert len(played) == last["steps"] == last["replay_size"] == 3000
    assert len(rows) == last["samples"] == 4 * (3000 - 100)
    assert len({env for env, _, _ in places}) == 8
    assert last["episodes"] == len(run.episodes) == sum(row["ending"] is not None for row in played)
    assert run.episodes["steps"].is_sorted() and set(run.episodes["actor"]) == {0, 1}


def test_scores_are_whole_unclipped_games_while_the_replay_is_clipped(train, tmp_path):
    script = {"lengths": [3], "rewards": [7, 200, -3], "deaths": [0, 1, 2]}
    settings = {
        "env": {"stack": 2, "clip_rewards": True, "life_loss_ends_return": True},
        "learner.network_kwargs.log": str(tmp_path),
    }
    run = train(script, settings, network=scripted.Recording, loss=scripted.recording_loss, steps=360)
    assert run.episodes["score"].to_list() == [204] * 120
    assert run.status["metrics"]["score"] == 204
    stored = {(now[-1][2], total) for batch in scripted.read(tmp_path, "batches") for now, _, total, _, _ in batch}
    assert stored == {(0, 1), (1, 1), (2, -1)}


def test_each_environment_explores_at_its_own_rung(train, tmp_path):
    settings = {"exploration": {"rule": "ladder", "ladder_base": 0.8}, "actors.envs": 2, "replay.ratio": 0.25}
    script = {"log": str(tmp_path), "actions": 50, "sleep": 1e-5}
    train(script, settings, loss=scripted.still_loss, actors=2, steps=16_000)
    late = [rows[len(rows) // 2 :] for rows in steps_by_env(tmp_path).values()]
    shares = sorted(np.mean([row["action"] != 0 for row in rows]) * 50 / 49 for rows in late)
    np.testing.assert_allclose(shares, 0.8 ** (1 + 7 * np.arange(3, -1, -1) / 3), atol=0.05)


def test_published_weights_reach_every_actor(train, tmp_path):
    settings = {"exploration": {"epsilon_start": 0, "epsilon_end": 0}, "learner.learning_rate": 0.5}
    run = train({"log": str(tmp_path)}, settings, loss=scripted.last_action_loss, actors=3, shards=2, steps=12_000)
    assert [rows[-1]["action"] for rows in steps_by_env(tmp_path).values()] == [3] * 12
    assert qfleet.load(run).act(scripted.frame(0, 0, 0)) == 3


@pytest.mark.parametrize(("slow", "actors"), [("actors", 1), ("actors", 4), ("learner", 1), ("learner", 4)])
def test_the_replay_ratio_holds_whichever_side_is_slow(train, slow, actors):
    script, loss = ({"sleep": 0.0003 * actors**0.5}, "huber") if slow == "actors" else ({}, scripted.slow_loss)
    run = train(script, {"replay.ratio": 1.5, "actors.envs": 8}, loss=loss, actors=actors, steps=4800)
    slack = window_steps(run.config) + 128
    # On Ray the parts report at different moments, up to a few tenths of a second apart.
    rows = run.metrics.to_dicts()
    for before, row, after in zip(rows, rows[2:], rows[4:], strict=False):
        assert before["samples"] / 1.5 <= max(0, row["steps"] - 100) <= after["samples"] / 1.5 + slack
    assert len(rows) > 4 or slow == "actors"
    assert rows[-1]["updates"] == int(1.5 * (4800 - 100) / 16)
    if slow == "learner":
        learning = run.metrics.filter(run.metrics["updates"] > 0)
        assert learning["actor_wait"].median() > learning["learner_wait"].median()


@pytest.mark.parametrize("advantage", [0, 0.5])
def test_q_converges_to_the_known_answer(train, advantage):
    """Games are cut after 6 steps, so the answer also needs time limits to bootstrap."""
    learner = {"n_step": 1, "gamma": 0.9, "advantage": advantage, "double": False, "learning_rate": 0.01}
    settings = {"learner": learner | {"target_period_updates": 20, "batch_size": 64}, "replay.ratio": 16}
    settings["exploration.epsilon_end"] = 1
    run = train(None, settings, env="scripted:ScriptedChain-v0", network=scripted.Table, steps=5000)
    exact = scripted.Chain.exact_q(0.9)
    best = exact.max(1, keepdims=True)
    agent = qfleet.load(run)
    np.testing.assert_allclose(agent.q_values(np.arange(10, 14)), best - (best - exact) / (1 - advantage), atol=0.01)
    assert agent.act(np.arange(10, 14)).tolist() == [0] * 4


def test_code_that_only_this_process_knows_is_used(train):
    class Local(scripted.Table):
        pass

    gym.register("OnlyHere-v0", entry_point=lambda: scripted.Chain())
    try:
        run = train(env="OnlyHere-v0", network=Local, loss=lambda *a: scripted.last_action_loss(*a), steps=400)
    finally:
        del gym.registry["OnlyHere-v0"]
    agent = qfleet.load(run)
    assert isinstance(agent.network, Local) and agent.act(10) == 0


@pytest.mark.parametrize(
    ("limit", "episodes"), [({"episodes": 33}, 33), ({"target_score": 5}, 20), ({"minutes": 0.001}, None)]
)
def test_the_first_limit_ends_the_run(train, limit, episodes):
    run = train(steps="1M", **limit)
    assert (run.status["state"], run.status["reason"]) == ("finished", *limit)
    assert episodes is None or len(run.episodes) == run.metrics["episodes"][-1] == episodes
    assert qfleet.load(run).steps == run.metrics["steps"][-1]


MESSAGES = {
    "raise": r"(?s){} raised an exception.*scripted\.py.*ZeroDivisionError: scripted fault",
    "sys.exit": r"(?s){} raised an exception.*SystemExit",
    "freeze": "{} is frozen",
}


@pytest.mark.parametrize(
    ("part", "fault"), [("actor-0", "sys.exit"), ("actor-0", "freeze"), ("learner", "raise"), ("learner", "freeze")]
)
def test_without_restarts_a_part_that_raises_exits_or_freezes_ends_the_run_and_is_named(train, part, fault):
    settings = {"runtime.timeout_seconds": 3 if fault == "freeze" else 60, "runtime.max_restarts": 0}
    with pytest.raises(qfleet.RunFailed, match=MESSAGES[fault].format(part)):
        if part == "learner":
            settings["learner.network_kwargs.fault"] = fault
            train(None, settings, network=scripted.Recording, loss=scripted.faulty_loss)
        else:
            train({"fault": fault}, settings)
    status = qfleet.Run("run").status
    assert status["state"] == "failed" and part in status["reason"]
    assert part == "learner" or qfleet.load("run").updates > 0


def test_a_diverged_loss_stops_the_run_and_keeps_the_last_good_weights(train):
    settings = {"learner.network_kwargs.fault": "nan", "learner.publish_period_updates": 8}
    with pytest.raises(qfleet.RunFailed, match="diverged: the loss is not finite at update 41"):
        train(None, settings, network=scripted.Recording, loss=scripted.faulty_loss)
    agent = qfleet.load("run")
    assert agent.updates == 32
    assert 0 < agent.q_values(scripted.frame(0, 0, 0))[-1] < 1


def test_a_shard_that_raises_in_one_process_is_named(monkeypatch):
    monkeypatch.setattr("qfleet.replay_server.store.ChunkStore.gather", lambda *_: scripted.misbehave("raise"))
    with pytest.raises(qfleet.RunFailed, match=MESSAGES["raise"].format("replay-0")):
        qfleet.train("scripted:Scripted", settings=SMALL, in_process=True, progress=False)


def test_the_replay_does_not_pin_rays_object_store(shared_ray):
    """Over ten times the store's 80 MB is inserted, and weights of 2 MB are published throughout."""
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    def store():
        return get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats

    used, done = [], threading.Event()

    def watch():
        while not done.wait(0.2):
            used.append(store().object_store_bytes_used)

    watcher = threading.Thread(target=watch)
    watcher.start()
    settings = SMALL | {
        "env.kwargs": {"side": 200, "noise": True, "lengths": [500]},
        "replay": {"capacity": 8000, "ratio": 0.05},
        "learner": {"batch_size": 2, "prefetch_batches": 2, "network_kwargs.ballast": 500_000},
    }
    try:
        run = qfleet.train("scripted:Scripted", preset="control", settings=settings, steps=20_000, progress=False)
    finally:
        done.set()
        watcher.join()
    last = run.status["metrics"]
    assert last["replay_bytes"] / last["replay_size"] * last["steps"] > 10 * 80 * 2**20
    assert 0 < max(used) < 60 * 2**20
    assert store().spilled_bytes_total == 0
    assert ray.is_initialized()


def test_a_gpu_that_the_cluster_lacks_is_refused_at_once(shared_ray, monkeypatch):
    monkeypatch.setattr("qfleet.planning.choose_device", lambda name: torch.device("cuda"))
    with pytest.raises(qfleet.UsageError, match="needs 1 GPU, and Ray has 0 free"):
        qfleet.train("CartPole-v1", run="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("preset", "settings", "rounds"),
    [
        ("fqi", {"learner.network": "trees", "learner.network_kwargs.trees": 3, "rounds.episodes": 25}, 3),
        ("batch-replay", {"rounds.episodes": 20, "rounds.fits": 300}, 3),
    ],
)
def test_rounds_spread_over_actors_and_shards_and_end_with_a_fit_to_everything(transport, preset, settings, rounds):
    settings = settings | {"learner.gamma": 0.9, "exploration.epsilon_end": 1}
    placement = {"actors": 2, "shards": 2, "in_process": transport == "in_process", "progress": False}
    run = qfleet.train("scripted:ScriptedChain-v0", preset=preset, settings=settings, episodes=60, **placement)
    last = run.status["metrics"]
    assert (last["episodes"], last["rounds"], run.status["reason"]) == (60, rounds, "episodes")
    assert last["replay_size"] == last["steps"] == run.episodes["length"].sum() and set(run.episodes["actor"]) == {0, 1}
    np.testing.assert_allclose(qfleet.load(run).q_values(np.arange(10, 14)), scripted.Chain.exact_q(0.9), rtol=0.01)
    assert run.fits["round"].unique().to_list() == [1, 2, 3] and run.fits["q_change"][-1] == last["q_change"] < 0.01


def test_each_round_is_played_with_the_weights_of_the_round_before(transport, tmp_path):
    """The loss makes another action greedy in each round."""
    settings = {
        "env.kwargs": {"log": str(tmp_path), "actions": 6},
        "actors.envs": 2,
        "exploration": {"epsilon_start": 0, "epsilon_end": 0},
        "rounds": {"steps": 120, "fits": 1},
        "learner": {"optimiser": "sgd", "learning_rate": 1.0},
    }

    def next_action_loss(online, target, batch):
        online.calls += 1
        return -online(batch.observations)[:, online.calls % 6] * online.calls

    code = {"network": scripted.Recording, "loss": next_action_loss, "in_process": transport == "in_process"}
    qfleet.train("scripted:Scripted", preset="batch-replay", settings=settings, steps=600, shards=2, **code)
    for rows in steps_by_env(tmp_path).values():
        assert [row["action"] for row in rows[60:]] == [1] * 60 + [2] * 60 + [3] * 60 + [4] * 60


def test_an_actor_that_keeps_raising_is_replaced_with_fresh_seeds_and_then_ends_the_run(train, tmp_path):
    settings = {"exploration": {"epsilon_start": 0, "epsilon_end": 0}, "learner.learning_rate": 0.5}
    with pytest.raises(qfleet.RunFailed, match=MESSAGES["raise"].format("actor-0") + ".*3 times in a row"):
        train({"fault": "raise", "log": str(tmp_path), "sleep": 0.001}, settings, loss=scripted.last_action_loss)
    run, played = qfleet.Run("run"), steps_by_env(tmp_path)
    assert run.events["event"].to_list() == ["restart", "restart", "gave_up"] and run.last_metrics["restarts"] == 2
    assert len(played) == 12 and sum({row["action"] for row in rows} == {3} for rows in played.values()) == 8
    assert qfleet.load(run).updates > 0


def test_a_learner_that_is_started_again_has_its_checkpoints_weights_and_optimiser(train):
    """Under a constant gradient, Adam moves a weight by the learning rate at each update."""

    def failing_once(online, target, batch):
        online.calls += 1
        if online.calls == 300:
            scripted.misbehave("raise")
        return scripted.slow_loss(online, target, batch) + scripted.last_action_loss(online, target, batch)

    settings = {"learner": {"learning_rate": 0.01, "weight_average": 0, "weight_decay": 0}}
    settings["checkpoint.every_seconds"] = 0.1
    run = train(None, settings, network=scripted.Recording, loss=failing_once, steps=2700)
    update = Checkpoints(run, print).latest()["learner"]["update"]
    assert (run.last_metrics["restarts"], run.last_metrics["updates"]) == (1, 325)
    assert 40 < update["optimiser"]["values/steps"] <= 325  # a new learner would have made 26
    moved = qfleet.load(run).q_values(scripted.frame(0, 0, 0))[-1]
    assert moved == pytest.approx(0.01 * update["optimiser"]["values/steps"], rel=0.01)


@pytest.mark.parametrize("transport", ["in_process"])
def test_failures_with_healthy_work_between_them_do_not_add_up(train, monkeypatch):
    monkeypatch.setattr("qfleet.runtime.crew._HEALTHY_SECONDS", {False: 0.0, True: 0.0})
    script = {"fault": "raise", "sleep": 0.001}
    run = train(script, {"runtime.max_restarts": 1}, steps=3700)
    assert run.status["reason"] == "steps" and run.last_metrics["restarts"] >= 3


@pytest.mark.parametrize("transport", ["in_process"])
def test_an_actor_that_keeps_freezing_ends_the_run_after_its_restarts(train):
    with pytest.raises(qfleet.RunFailed, match=r"(?s)actor-0 is frozen.*2 times in a row"):
        train({"fault": "freeze"}, {"runtime.timeout_seconds": 3, "runtime.max_restarts": 1})
    assert qfleet.Run("run").events["event"].to_list() == ["restart", "gave_up"]


def test_a_run_resumes_elsewhere_with_other_numbers_of_actors_and_shards(train, transport, tmp_path):
    script, settings = {"log": str(tmp_path), "lengths": [7, 40]}, {"replay.priority_exponent": 0.5}
    first = qfleet.train(
        "scripted:Scripted",
        preset="control",
        settings=SMALL | settings | {"env.kwargs": script},
        shards=3,
        steps=1000,
        in_process=True,
        progress=False,
    )
    first.path.rename("moved")
    run = qfleet.resume("moved", steps=2000, actors=2, shards=2, in_process=transport == "in_process", progress=False)
    last, stored = run.last_metrics, scripted_steps(itertools.chain(*stored_chunks(run).values()))
    assert (last["steps"], last["replay_size"], last["samples"], last["resumes"]) == (2000, 2000, 3792, 1)
    trial = seeds.stream(0, "trial").integers(2**31, size=2)
    played = [(tuple(r["place"]), r["action"]) for r in scripted.read(tmp_path, "steps") if r["place"][0] not in trial]
    assert sorted(stored) == sorted(played) and len(set(stored)) == 2000
    assert (
        run.metrics["steps"].is_sorted()
        and run.metrics["seconds"].is_sorted()
        and len(run.episodes) == last["episodes"]
    )
