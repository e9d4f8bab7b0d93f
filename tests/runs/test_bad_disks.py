"""Saves that crash, disks that fill up, and files that are damaged or cannot be read."""

import contextlib
import errno
import os
import resource
import shutil
import threading
from pathlib import Path

import pytest
from helpers import stored_chunks
from resumable import latest, train

import qfleet
from qfleet.runs import files
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.logs import Logs


def test_a_crash_at_any_write_of_a_save_leaves_a_whole_checkpoint(monkeypatch):
    """The folder is copied as it stands before and after each step that changes it."""
    train(env="CartPole-v1", steps=400, shards=2)
    monkeypatch.setattr("qfleet.replay_server.shard._PAGE_BYTES", 16_000)
    copies, inside = [], threading.local()

    def copying(real):
        def call(*arguments, **options):
            if threading.current_thread().name == "qfleet-save" and not getattr(inside, "copying", False):
                inside.copying = True
                copies.append(shutil.copytree("run", f"copy-{len(copies)}", ignore=shutil.ignore_patterns(".status*")))
                inside.copying = False
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        qfleet.resume("run", steps=1400, progress=False)
    steps = []
    for copy in copies:
        damage = []
        checkpoints = Checkpoints(qfleet.Run(copy), lambda *found, damage=damage: damage.append(found))
        state = checkpoints.latest()
        for number, shard in enumerate(state["shards"]):
            assert sum(page.lengths.sum() for page, _ in checkpoints.pages(state, number, 2)) >= shard["size"]
        assert not damage and qfleet.load(copy).updates
        steps.append(state["steps"])
    assert len(copies) > 40 and steps == sorted(steps) and (steps[0], steps[-1]) == (400, 1400)
    for copy in copies[7::20]:
        assert qfleet.resume(copy, steps=1440, progress=False).last_metrics["replay_size"] == 700
        assert not list(Path(copy).rglob("*.tmp"))


def spoil(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_damaged_state_falls_back_to_the_checkpoint_before_and_damaged_weights_to_the_newest_whole():
    train(env="CartPole-v1", steps=400)
    run = qfleet.resume("run", steps=600, progress=False)
    spoil(run.weights_path)
    with pytest.warns(UserWarning, match="damaged.*step-600"):
        assert qfleet.load(run).steps == 600
    spoil(max(run.path.glob("checkpoints/state-*")))
    qfleet.resume("run", steps=700, progress=False)
    assert "Going back to the checkpoint at step 400" in run.events["message"][-1]
    assert run.metrics["steps"].to_list() == [400, 700] and run.last_metrics["replay_size"] == 700
    for path in run.path.glob("checkpoints/state-*"):
        spoil(path)
    with pytest.raises(qfleet.UsageError, match="no whole checkpoint"):
        qfleet.resume("run", steps=800)


@pytest.mark.parametrize("harm", [spoil, Path.unlink])
def test_a_bad_chunk_file_loses_only_its_own_transitions_and_they_are_counted(harm):
    train(env="CartPole-v1", steps=400)
    run = qfleet.resume("run", steps=600, progress=False)
    before, (name, _, count) = stored_chunks(run), latest(run)["shards"][0]["segments"][1]
    harm(run.path / "checkpoints" / "replay" / name)
    last = qfleet.resume("run", steps=650, progress=False).last_metrics
    assert (last["lost_transitions"], last["replay_size"]) == (count, 650 - count)
    del before[name]
    assert set().union(*before.values()) <= set().union(*stored_chunks(run).values())


def test_a_full_disk_is_reported_and_harms_no_checkpoint(monkeypatch, capsys):
    run, real = train(env="CartPole-v1", steps=400), files.write_atomically
    before = {path: path.read_bytes() for path in run.weights_path.parent.rglob("*.*")}

    def full(path, *parts):
        if path.name.startswith("state-"):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, *parts)

    with monkeypatch.context() as patch, pytest.raises(qfleet.RunFailed, match=r"No space.*at step 400 is whole"):
        patch.setattr(files, "write_atomically", full)
        qfleet.resume("run", steps=2000)
    assert "Training goes on" in capsys.readouterr().err and run.last_metrics["failed_saves"] > 0
    assert {path: path.read_bytes() for path in run.weights_path.parent.rglob("*.*")} == before
    assert qfleet.resume("run", progress=False).last_metrics["steps"] == 2000


@pytest.mark.parametrize("number", [errno.EACCES, errno.ESTALE])
def test_checkpoints_that_cannot_be_read_are_not_taken_for_none(monkeypatch, number):
    run = train(steps=300)
    history = run.metrics_path.read_bytes()

    def failing(function):
        def call(path=".", *arguments, **options):
            if "checkpoints" in Path(str(path)).parts:
                raise OSError(number, os.strerror(number))
            return function(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "scandir", "listdir"):
            patch.setattr(os, name, failing(getattr(os, name)))
        for attempt in (lambda: train(resume=True), lambda: qfleet.load(run)):
            with pytest.raises(qfleet.UsageError, match=f"Cannot read .*checkpoints: {os.strerror(number)}"):
                attempt()
    assert run.metrics_path.read_bytes() == history != b""


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EMFILE])
@pytest.mark.parametrize("pattern", ["state-*", "replay/*"])
def test_a_file_that_cannot_be_read_for_a_while_is_not_taken_for_lost(monkeypatch, pattern, number):
    train(env="CartPole-v1", steps=400)
    run, real = qfleet.resume("run", steps=600, progress=False), Path.read_bytes
    newest = max(run.path.glob(f"checkpoints/{pattern}")).name

    def read_bytes(path):
        if path.name == newest:
            raise OSError(number, os.strerror(number))
        return real(path)

    with monkeypatch.context() as patch, pytest.raises(qfleet.UsageError, match=f"Cannot read .*{newest}"):
        patch.setattr(Path, "read_bytes", read_bytes)
        qfleet.resume("run", steps=650, progress=False)
    last = qfleet.resume("run", steps=650, progress=False).last_metrics
    assert (last["lost_transitions"], last["replay_size"], last["resumes"]) == (0, 650, 2)


@contextlib.contextmanager
def no_file_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_run_that_a_full_disk_kept_from_starting_starts_once_there_is_room():
    with no_file_beyond(100), pytest.raises(qfleet.UsageError, match="Cannot make the run folder"):
        train(steps=200, resume=True)
    Path("run/.config.toml.tmp").write_text("se")  # as a kill would leave it
    assert train(steps=200, resume=True).last_metrics["steps"] == 200


def test_an_emptied_config_does_not_make_a_run_free_to_write_over():
    run = train(steps=200)
    run.config_path.write_text("")
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    with pytest.raises(qfleet.UsageError):
        train(steps=200, resume=True)
    assert {path: path.read_bytes() for path in run.path.rglob("*.*")} == before


def test_a_line_that_only_partly_fits_is_left_out_whole():
    run, errors = train(steps=200), []
    logs = Logs(run, latest(run)["logs"], errors.append)
    before = run.episodes_path.read_bytes()
    with no_file_beyond(len(before) + 5):
        logs.add_episodes([{"score": 1.0}])
    logs.add_episodes([{"score": 2.0}])
    assert run.episodes_path.read_bytes() == before + b'{"score": 2.0}\n'
    assert [error.errno for error in errors] == [errno.EFBIG]
