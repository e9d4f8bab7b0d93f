"""An S3 server on loopback, and a run to put in it."""

import functools
import os
import shutil

import botocore.session
import pytest
from mirrored import train
from store import BUCKET, Store

from qfleet.runs import bucket, mirror


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:  # so that each client does not parse S3's description again
        patch.setattr(botocore.session, "create_loader", functools.cache(botocore.session.create_loader))
        yield (made := Store())
    made.refuse()


@pytest.fixture(autouse=True)
def store(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(mirror, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(mirror, "START_SECONDS", 60)
    monkeypatch.setitem(bucket._STORES["s3"][2], "config_kwargs", {"retries": {"total_max_attempts": 1}})
    yield server
    server.reset()


@pytest.fixture
def url(tmp_path):
    return f"s3://{BUCKET}/{tmp_path.name}"


@pytest.fixture(scope="session")
def stages(tmp_path_factory):
    """One run after 400, 700 and 1,000 steps, which evict; and a fork of the first, whose files have the same names."""
    root = tmp_path_factory.mktemp("stages")
    for name, steps in ("first", 400), ("second", 700), ("third", 1000):
        shutil.copytree(train(root / "run", steps=steps, resume=True), root / name)
    train(shutil.copytree(root / "first", root / "fork"), steps=600, resume=True, actors=2)
    return root
