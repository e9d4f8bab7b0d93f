"""Checkpoints and resuming, in one process."""

import contextlib
import errno
import itertools
import json
import shlex
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import scripted
from helpers import start_cli, stored_chunks, wait_for
from resumable import DQN, QUIET, latest, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qfleet
from qfleet.common import encoding, presets
from qfleet.runs import files, kept_weights, lock
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runtime.in_process import TURNS, InProcess


def everything(run):
    """Weights, optimiser, counters and random state; the replay with its priorities; and the games."""
    state, pages = latest(run), Checkpoints(run, print).pages
    replay = []
    for number, shard in enumerate(state["shards"]):
        found = [page for page, _ in pages(state, number, len(state["shards"]))]
        chunks = [c.tobytes() for page in found for c in np.split(page.data, np.cumsum(page.sizes)[:-1])]
        held = np.repeat(np.arange(len(chunks)), np.concatenate([page.lengths for page in found]))[-shard["size"] :]
        replay.append([[chunks[k] for k in held], *(shard[name] for name in ("inserted", "priorities", "random"))])
    return state["learner"], replay, run.weights_path.read_bytes(), run.episodes.select("score", "length").rows()


@contextlib.contextmanager
def signal_after(advances, raises=qfleet.Interrupted):
    count, real = itertools.count(1), InProcess.advance

    def advance(self):
        if next(count) == advances:
            signal.raise_signal(signal.SIGINT)
        return real(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(raises):
        patch.setattr(InProcess, "advance", advance)
        yield


@pytest.mark.parametrize("placement", [{}, {"actors": 2, "shards": 3, "network": scripted.Normed}])
def test_a_run_stopped_three_times_equals_one_that_never_was_bit_for_bit(placement):
    due = everything(train("whole", **placement))
    for advances in (5, 31, 22):  # in the warm-up, and twice after it
        with signal_after(advances):
            train(resume=True, **placement)
        actor = encoding.decode(latest("run")["moment"])[1][-1]
        assert actor["_chunker"]["_held"].any() and actor["_scoreboard"]["_lengths"].any()
    run = qfleet.resume("run", progress=False)
    np.testing.assert_equal(everything(run), due)
    board = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("steps")
    assert [point.step for point in board] == run.metrics["steps"].to_list() == sorted(set(run.metrics["steps"]))


@pytest.mark.parametrize("first", [60, 1101])
def test_a_finished_run_given_a_larger_budget_equals_one_that_always_had_it(first):
    train(steps=first)
    np.testing.assert_equal(everything(qfleet.resume("run", steps=1500, progress=False)), everything(train("whole")))


@pytest.mark.parametrize(
    ("preset", "network", "settings", "advances"),
    [
        ("online", "tiles", {}, 41),
        ("batch-replay", "mlp", {"rounds": {"episodes": 3, "fits": 100}}, 20),
        (
            "batch-replay",
            "tiles",
            {"rounds": {"steps": 50, "fits": 40}, "learner.batch_size": 1, "replay.chunk_steps": 1},
            29,
        ),
        (
            "fqi",
            "trees",
            {"rounds": {"episodes": 4, "fits": 40, "reset": False}, "learner.network_kwargs.trees": 2},
            17,
        ),
    ],
)
def test_the_batch_methods_resume_bit_for_bit(preset, network, settings, advances):
    arguments = {"preset": preset, "network": network, "settings": settings, "steps": 200, "resume": True}
    for _ in range(2):
        with signal_after(advances):
            train(**arguments)
    found, due = train(**arguments), train("whole", **arguments)
    np.testing.assert_equal(everything(found), everything(due))
    assert found.fits.equals(due.fits)


def test_a_finished_run_of_rounds_goes_on_in_whole_rounds():
    arguments = {"preset": "batch-replay", "settings": {"rounds": {"steps": 50, "fits": 10}}, "resume": True}
    train(steps=100, **arguments)
    np.testing.assert_equal(
        everything(train(steps=300, **arguments)), everything(train("whole", steps=300, **arguments))
    )


def test_a_run_that_has_lost_its_whole_replay_plays_on():
    with signal_after(100):
        train(env="CartPole-v1", settings=DQN | {"replay.ratio": 16})
    shutil.rmtree("run/checkpoints/replay")
    last = qfleet.resume("run", progress=False, minutes=1).last_metrics
    assert (last["steps"], last["samples"]) == (1500, 16 * 1400) and last["lost_transitions"] > 100


def test_with_other_shards_a_full_replay_keeps_its_newest_transitions():
    run = train(
        env=scripted.Scripted, settings=DQN | {"env.stack": 1}, network=scripted.Constant, preset="control", shards=3
    )
    checkpoints = Checkpoints(run, print)
    dealt = [sum(page.lengths.sum() for page, _ in checkpoints.pages(checkpoints.latest(), k, 2)) for k in range(2)]
    assert 700 <= sum(dealt) <= 700 + 3 * 4 and abs(dealt[0] - dealt[1]) <= 5


def test_schedules_and_the_optimiser_go_on_where_games_start_anew():
    before = latest(first := train(env="CartPole-v1", steps=600))["learner"]["update"]
    epsilon = first.last_metrics["epsilon"]
    after = latest(run := qfleet.resume("run", steps=616, progress=False))["learner"]["update"]
    assert after["updates"] - before["updates"] == 2 and epsilon - 0.1 < run.last_metrics["epsilon"] <= epsilon < 0.7
    assert after["optimiser"]["head.linear.weight/steps"] == after["updates"] == 64


def test_a_save_writes_only_new_chunks_and_the_disk_stays_bounded():
    train(env="CartPole-v1", steps=400)
    old, sizes = stored_chunks(qfleet.Run("run")), []
    assert old.items() <= stored_chunks(qfleet.resume("run", steps=500, progress=False)).items()
    for steps in range(800, 5000, 300):
        run = qfleet.resume("run", steps=steps, progress=False)
        sizes.append(sum(path.stat().st_size for path in run.weights_path.parent.rglob("*.*")))
    kept = list(kept_weights.along_the_way(run))
    assert max(sizes[-5:]) < 1.05 * min(sizes[-5:]) and len(list(run.path.glob("checkpoints/state-*"))) == 2
    assert len(kept) == 10 and kept[0] < 400 and kept[-1] == 4700 and max(np.diff(kept)) <= 900
    assert qfleet.load(run, checkpoint=kept[3]).steps == kept[3]
    with pytest.raises(qfleet.UsageError, match=f"Choose from last, best, {kept[0]}"):
        qfleet.load(run, checkpoint=7)


def test_the_best_weights_are_those_with_the_best_training_score():
    class Fading(scripted.Scripted):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -abs(self.played - 250.0), *rest

    settings = DQN | {"checkpoint.every_seconds": 0.01}
    run = train(env=Fading, settings=settings, preset="control", network=scripted.Constant, loss=scripted.slow_loss)
    assert 350 < qfleet.load(run, checkpoint="best").steps < 900 and qfleet.load(run).steps == 1500


def test_a_newer_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        train(steps=200)
    with pytest.raises(qfleet.UsageError, match="format 99"):
        qfleet.resume("run", steps=300)


@pytest.mark.parametrize("stored", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_goes_on_or_says_that_it_has_only_weights(stored):
    run = qfleet.Run(shutil.copytree(stored, "moved"))
    before, weights = run.last_metrics, run.weights_path.read_bytes()
    if stored.name.startswith("format-1"):
        with pytest.raises(qfleet.UsageError, match="cannot be resumed"):
            qfleet.resume(run, steps=10**6)
        assert run.weights_path.read_bytes() == weights and run.last_metrics == before
    else:
        last = qfleet.resume(run, steps=before["steps"] + 40, progress=False).last_metrics
        over = TURNS if run.config.rounds.episodes else 0  # there, credit is not counted in steps
        assert last["replay_size"] == last["steps"] and 40 <= last["steps"] - before["steps"] <= 40 + over
        assert last["updates"] > before["updates"]


def test_a_stored_run_keeps_its_recipe_when_its_preset_gains_settings(monkeypatch):
    run, load = qfleet.Run(shutil.copytree(Path(__file__).parent / "stored" / "format-2-dqn", "moved")), presets.load
    newer = {"exploration.longest_repeat_steps": 8, "learner.gamma_start": 0.5, "learner.learning_rate_late": 1e-5}
    monkeypatch.setattr(presets, "load", lambda name: load(name) | newer)
    config = qfleet.resume(run, steps=run.last_metrics["steps"] + 40, progress=False).config
    assert (config.exploration.longest_repeat_steps, config.learner.gamma_start) == (1, None)
    assert config.learner.learning_rate_late is None


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, "seed"),
        ({"env": "CartPole-v1"}, "env.id"),
        ({"settings": {"learner.gamma": 0.5}}, "learner.gamma"),
    ],
)
def test_a_setting_that_cannot_change_is_refused_by_name_and_nothing_is_touched(change, name):
    run = train(steps=200)
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    with pytest.raises(qfleet.UsageError, match=f"{name} cannot change"):
        qfleet.resume("run", steps=300, **change)
    assert train(steps=200, resume=True).status["state"] == "finished"  # as a requeued job would
    assert {path: path.read_bytes() for path in run.path.rglob("*.*")} == before


def test_a_new_budget_lifts_only_the_limits_that_were_reached():
    train(steps=200, episodes=60)
    run = qfleet.resume("run", minutes=5, progress=False)
    assert (run.status["reason"], run.config.budget.steps, len(run.episodes)) == ("episodes", None, 60)


def test_a_requeued_job_that_missed_its_target_is_not_given_more_steps(monkeypatch):
    load = presets.load
    monkeypatch.setattr(presets, "load", lambda name: load(name) | {"budget.steps": 200})
    for _ in range(2):
        assert train(steps=None, target_score=1e6, resume=True).last_metrics["steps"] == 200
    assert qfleet.resume("run", target_score=1e6, progress=False).last_metrics["steps"] == 400


def test_an_atari_network_and_its_optimiser_go_on_from_where_they_were():
    """The checkpoint that a resume writes before any update holds what the kernels' own buffers were given."""
    before = latest(train(env="pong", settings={"replay.min_size": 200, "actors.envs": 2}, steps=600))["learner"]
    after = latest(qfleet.resume("run", steps=602, progress=False))["learner"]
    assert before["update"]["updates"] == 25
    np.testing.assert_equal(after["update"], before["update"])
    assert qfleet.load(qfleet.resume("run", steps=1000, progress=False)).updates == 50


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_cuts_the_save_short_and_harms_nothing(monkeypatch, number):
    run, real, over = train(env="CartPole-v1", steps=400), files.write_atomically, threading.Event()
    monkeypatch.setattr("qfleet.runtime.signals._SAME_REQUEST_SECONDS", 0)

    def stuck(path, *parts):
        if path.name.startswith("state-"):
            signal.pthread_kill(threading.main_thread().ident, number)
            over.wait(60)
            raise OSError(errno.EINTR, "The process has ended")
        real(path, *parts)

    with monkeypatch.context() as patch, signal_after(3, KeyboardInterrupt):
        patch.setattr(files, "write_atomically", stuck)
        qfleet.resume("run", minutes=5, progress=False)
    saving = [thread for thread in threading.enumerate() if thread.name == "qfleet-save"]
    over.set()
    assert saving and latest(run)["steps"] == 400
    wait_for(lambda: not any(thread.is_alive() for thread in saving))
    last = qfleet.resume("run", steps=500, progress=False).last_metrics
    assert (last["replay_size"], last["lost_transitions"]) == (500, 0)


def test_status_stop_and_the_lock_know_a_live_run_from_a_dead_one():
    def command(*arguments):
        process = start_cli(*arguments)
        out, err = process.communicate()
        return process.returncode, out + err

    def start():
        lines = len(qfleet.Run("run").metrics)
        process = start_cli("resume", "run", "--minutes", 9, "--set", "runtime.metrics_every_seconds=0.1")
        wait_for(lambda: len(qfleet.Run("run").metrics) > lines + 1)
        return process

    run, process = train(steps=200), start()
    status = json.loads(command("status", "run", "--json")[1])
    assert status["state"] == "running" and status["steps"] > 200
    assert {(part["role"], part["pid"]) for part in status["processes"]} == {
        (r, process.pid) for r in ("actor", "replay", "learner")
    }
    with pytest.raises(qfleet.UsageError, match="already running"):
        qfleet.resume("run")
    assert "Stopped at step" in command("stop", "run")[1] and process.wait() == 0
    assert run.status["state"] == "stopped" and latest(run)["steps"] == run.last_metrics["steps"]
    process = start()
    process.kill()
    process.communicate()
    assert command("status", "run")[1].startswith("failed: The supervisor died") and not run.stop()
    assert qfleet.resume("run", steps=latest(run)["steps"] + 100, progress=False).metrics["steps"].is_sorted()


def test_a_command_that_an_error_suggests_can_be_pasted():
    run = train("my run; $HOME", steps=200)
    with lock.held(run.path), pytest.raises(qfleet.UsageError) as running:
        qfleet.resume(run, steps=300)
    with pytest.raises(qfleet.UsageError) as ended:
        run.scale(2)
    for error in (running, ended):
        assert shlex.split(str(error.value).partition(": qfleet ")[2])[1] == str(run.path)


def test_a_finished_run_from_a_larger_machine_is_left_as_it_is(capsys):
    run = qfleet.train("CartPole-v1", steps=200, in_process=True, progress=False)
    run.write_config(run.config.with_actors(10_000).replace(runtime=run.config.runtime.replace(in_process=False)))
    assert qfleet.resume(run).path == run.path and "has used its budget" in capsys.readouterr().err
    with pytest.raises(qfleet.UsageError, match="cannot fit in memory"):
        qfleet.resume(run, steps=400)


def test_a_retired_setting_is_ignored_in_a_stored_run_but_refused_when_given():
    run = train(steps=200)
    config, text = run.config, run.config_path.read_text()
    assert "[learner]\n" in text
    run.config_path.write_text(text.replace("[learner]\n", "[learner]\nweight_decay_late = 0.0\n"))
    assert run.config == config
    assert qfleet.load(run).steps == 200
    with pytest.raises(qfleet.UsageError, match="weight_decay_late"):
        qfleet.train(config=run.config_path, run="other", **QUIET)
    assert qfleet.resume(run, steps=300, progress=False).last_metrics["steps"] == 300
