"""A small run, and ways to mirror it and compare what comes back."""

import shutil
from pathlib import Path

import pytest
from helpers import stored_chunks
from store import CREDENTIALS

import qfleet
from qfleet.common import encoding
from qfleet.runs import manifest
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.mirror import Mirror

SETTINGS = {"actors.envs": 2, "replay": {"min_size": 100, "capacity": 500, "ratio": 0.5}, "learner.batch_size": 16}
QUIET = {"in_process": True, "progress": False, "device": "cpu"}
DENIED = "403 Forbidden", f"<Error><Code>InvalidToken</Code><Message>{' '.join(CREDENTIALS.values())}</Message></Error>"


def train(run="run", **arguments):
    return qfleet.train("keepaway", run=run, settings=SETTINGS, **QUIET | {"steps": 400} | arguments)


def become(stages, stage, folder="run"):
    """Leave `folder` as training up to that stage would: with files replaced and pruned, and never written over."""
    source, folder = stages / stage, Path(folder)
    names = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    for name in sorted(names, key=lambda name: (name.suffix == ".qfleet", name)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copy(source / name, folder / "draft")).replace(folder / name)
    for path in list(folder.glob("checkpoints/**/*.*")):
        if path.relative_to(folder) not in names:
            path.unlink()
    return qfleet.Run(folder)


def upload(url, run):
    with Mirror(url, run) as made:
        pass
    assert made.take_messages() == [] and made.lag_seconds == 0
    return run


def latest(run):
    return Checkpoints(qfleet.Run(run), lambda message, _: pytest.fail(message)).latest()


def contents(run):
    run = qfleet.Run(run)
    paths = (run.weights_path, run.config_path, run.metrics_path, run.episodes_path, *run.path.glob("tensorboard/*"))
    state = latest(run)
    return state["steps"], encoding.encode(state["learner"]), stored_chunks(run), [path.read_bytes() for path in paths]


def assert_nothing_spare(objects):
    (name,) = [name for name in objects if name.startswith("manifests/")]
    assert objects.keys() == {name} | manifest.Manifest.model_validate_json(objects[name]).blocks
