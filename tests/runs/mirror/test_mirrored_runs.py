"""Runs that train and resume with a mirror."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import start_cli, wait_for
from mirrored import DENIED, QUIET, SETTINGS, assert_nothing_spare, become, contents, train, upload
from store import Store

import qfleet
from qfleet.cli.main import main
from qfleet.common import presets
from qfleet.common.errors import UsageError
from qfleet.runs import bucket, manifest, mirror


def test_a_run_whose_folder_was_deleted_goes_on_from_its_mirror_as_if_it_had_not_been(stages, store, url):
    held = contents(train(mirror=url))
    shutil.rmtree("run")
    assert contents(qfleet.resume(url, folder="back", **QUIET)) == held
    run = qfleet.resume("back", steps=700, **QUIET)
    assert contents(run)[:3] == contents(stages / "second")[:3]
    held = contents(run)
    shutil.rmtree("back")
    assert contents(train("requeued", resume=True, steps=700, mirror=url)) == held
    assert_nothing_spare(store.objects(url))


@pytest.mark.parametrize("outage", [Store.refuse, Store.hang])
def test_an_outage_delays_the_mirror_and_not_the_training(outage, stages, store, url, monkeypatch):
    run = upload(url, become(stages, "first"))
    outage(store)
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "START_SECONDS", 0.05)
        patch.setattr(mirror, "PATIENCE_SECONDS", 0.05)
        patch.setattr(mirror.Mirror, "_answers", lambda self: False)
        patch.setattr(bucket, "ANSWER_SECONDS", 1000)  # so a run that waited for one call would not end
        with pytest.raises(qfleet.RunFailed, match="its end is not in the mirror"):
            qfleet.resume(run, steps=700, **QUIET)
    assert run.status["state"] == "finished" and contents(run)[:3] == contents(stages / "second")[:3]
    store.come_back()
    assert contents(mirror.fetch(url, Path("behind"))) == contents(stages / "first")
    qfleet.resume(run, **QUIET)
    assert contents(mirror.fetch(url, Path("back"))) == contents(run)


def test_a_command_for_another_run_does_not_take_the_mirrors_for_its_own(stages, url):
    upload(url, become(stages, "first"))
    with pytest.raises(UsageError, match=f"{url} holds another run: learner.batch_size is 16 there"):
        settings = {key: value for key, value in SETTINGS.items() if key != "learner.batch_size"}
        qfleet.train("keepaway", run="other", resume=True, mirror=url, settings=settings, **QUIET)
    assert not Path("other").exists()


def test_a_requeued_job_takes_its_mirror_after_its_preset_has_gained_settings(stages, url, monkeypatch):
    upload(url, become(stages, "first"))
    load, newer = presets.load, {"learner.learning_rate_late": 1e-5}
    monkeypatch.setattr(presets, "load", lambda name: load(name) | newer)
    job = {"run": "other", "resume": True, "mirror": url, "steps": 100} | QUIET
    with pytest.raises(UsageError, match="learning_rate_late is None there"):
        qfleet.train("keepaway", settings=SETTINGS | newer, **job)
    assert qfleet.train("keepaway", settings=SETTINGS, **job).config.learner.learning_rate_late is None


def test_a_killed_command_resumes_from_the_url_and_no_credential_is_kept(store, url, monkeypatch, capsys):
    flags = "--in-process", "--device", "cpu", "--set", "checkpoint.every_seconds=0.3"
    process = start_cli("train", "keepaway", "--run", "run", "--steps", "100M", "--mirror", url, *flags)
    try:
        wait_for(lambda: any(json.loads(v)["steps"] for k, v in store.objects(url).items() if k.endswith(".json")))
        denials = []
        store.before = lambda method, path: denials.append(path) or DENIED
        wait_for(lambda: denials and "delayed" in str(qfleet.Run("run").events["message"].to_list()))
    finally:
        process.kill()
    told = "".join(process.communicate())
    store.reset()
    kept = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    shutil.rmtree("run")
    steps = manifest.newest(bucket.Bucket(url)).steps
    monkeypatch.setattr(sys, "argv", ["qfleet", "resume", url, "--run", "back", "--steps", str(steps + 200)])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit) as end:
        main()
    told += "".join(capsys.readouterr())
    assert not end.value.code, told
    run = qfleet.Run("back")
    assert run.last_metrics["resumes"] == 1 and run.last_metrics["lost_transitions"] == 0
    assert run.events["steps"][0] == steps and manifest.newest(bucket.Bucket(url)).steps >= steps + 200
    assert not any(b"marker" in data.lower() for data in (told.encode(), *kept, *store.objects(url).values()))
