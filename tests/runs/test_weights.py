import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import VECTOR

import qfleet
from qfleet.runs import files, weights

STORED = sorted((Path(__file__).parent / "stored").iterdir())


def some(value):
    return weights.Weights({"w": np.full(3, value, np.float32), "count": np.array(7)}, VECTOR, 10, 2)


def test_a_failed_save_leaves_the_last_file_whole(monkeypatch):
    weights.save(Path("w"), some(1))

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        weights.save(Path("w"), some(2))
    np.testing.assert_equal(tuple(weights.load(Path("w"))), tuple(some(1)))
    assert list(Path().iterdir()) == [Path("w")]


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"", lambda data: data[:-1] + b"\x01"])
def test_a_damaged_file_is_named(damage):
    weights.save(Path("w"), some(1))
    Path("w").write_bytes(damage(Path("w").read_bytes()))
    with pytest.raises(qfleet.UsageError, match="w is damaged"):
        weights.load(Path("w"))


def test_a_newer_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        weights.save(Path("w"), some(1))
    with pytest.raises(qfleet.UsageError, match="format 99"):
        weights.load(Path("w"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_of_each_format_opens_and_gives_the_same_q_values(stored):
    run = qfleet.Run(shutil.copytree(stored, "moved"))
    due = json.loads((stored / "expected.json").read_text())
    agent = qfleet.load(run)
    observation = np.resize(np.array(due["pattern"], agent.task.dtype), agent.task.shape)
    np.testing.assert_allclose(agent.q_values(observation), due["q_values"], atol=1e-4)
    assert run.metrics["steps"][-1] == agent.steps and len(run.episodes) > 0
