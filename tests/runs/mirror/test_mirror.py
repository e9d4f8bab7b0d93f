"""Uploads to a mirror and downloads from it."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from gcsfs.retry import validate_response
from helpers import stored_chunks, wait_for
from mirrored import DENIED, assert_nothing_spare, become, contents, latest, upload
from store import CREDENTIALS

import qfleet
from qfleet.common.errors import UsageError
from qfleet.runs import bucket, manifest, mirror
from qfleet.runs.mirror import Mirror


def test_only_what_is_new_is_sent_and_what_is_replaced_goes(stages, store, url, monkeypatch):
    monkeypatch.setattr(manifest, "BLOCK_BYTES", 100_000)
    store.write(url, "blocks/notes.txt", b"mine")
    run = upload(url, become(stages, "first"))
    before, store.puts = store.objects(url), []
    upload(url, run)
    assert len(store.puts) == 1 and "/manifests/" in store.puts[0]
    upload(url, become(stages, "second"))
    sent, objects = [path[-64:] for path in store.puts if "/blocks/" in path], store.objects(url)
    assert len(set(sent)) == len(sent) and not set(sent) & {name[-64:] for name in before}
    assert objects.pop("blocks/notes.txt") == b"mine"
    assert_nothing_spare(objects)
    fetched = mirror.fetch(url, None)
    assert contents(fetched) == contents(run) and mirror.url_of(fetched) == url
    assert fetched.path.parent.name == "runs" and not [*fetched.path.glob(".*"), *run.path.glob(".*")]


def test_a_cut_after_any_change_leaves_a_whole_checkpoint_even_where_names_are_reused(stages, store, url, monkeypatch):
    upload(url, become(stages, "first"))
    moments, order = [], ["second", "fork", "third"]
    assert stored_chunks(qfleet.Run(stages / "second")).keys() & stored_chunks(qfleet.Run(stages / "fork")).keys()
    store.after = lambda: moments.append(store.objects(url))
    for stage in order:
        upload(url, become(stages, stage))
    wholes, found = [contents(stages / stage) for stage in ["first", *order]], []
    for number, objects in enumerate(moments):
        monkeypatch.setattr(bucket.Bucket, "names", lambda _, folder, objects=objects: sorted(objects))
        monkeypatch.setattr(bucket.Bucket, "get", lambda _, names, objects=objects: [objects[name] for name in names])
        found.append(wholes.index(contents(mirror.fetch(url, Path(f"cut-{number}")))))
    assert found == sorted(found) and set(found) == {0, 1, 2, 3} and len(found) > 20


def test_an_upload_ends_although_the_run_prunes_its_files_and_then_skips_to_the_newest(stages, store, url, monkeypatch):
    monkeypatch.setattr(manifest, "BLOCKS_AT_ONCE", 1)
    run, stalled, go, steps = become(stages, "first"), threading.Event(), threading.Event(), []
    store.before = lambda method, path: "/blocks/00000002" in path and (stalled.set() or not go.wait())
    store.after = lambda: steps.extend(json.loads(v)["steps"] for k, v in store.objects(url).items() if "json" in k)
    with Mirror(url, run) as made:
        assert stalled.wait(60)
        for stage in "second", "third":
            become(stages, stage)
        assert made.lag_seconds > 0
        go.set()
        wait_for(lambda: made.lag_seconds == 0)
    assert sorted(set(steps)) == [0, latest(stages / "first")["steps"], latest(run)["steps"]]
    assert made.take_messages() == [] and contents(mirror.fetch(url, Path("back"))) == contents(run)


def test_an_outage_is_told_once_and_so_is_its_end(stages, store, url):
    run = upload(url, become(stages, "first"))
    store.refuse()
    with Mirror(url, run) as made:
        (message,) = made.take_messages()
        assert "delayed: the store cannot be reached" in message
        become(stages, "second")
        wait_for(lambda: made.lag_seconds > 0.3)
        store.come_back()
        assert wait_for(made.take_messages) == [f"The mirror {url} has caught up, to step {latest(run)['steps']}."]
        assert made.lag_seconds == 0
    assert contents(mirror.fetch(url, Path("back"))) == contents(run)


def test_uploads_that_fail_halfway_do_not_pile_up(stages, store, url, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.05)
    run = upload(url, become(stages, "first"))
    with Mirror(url, run) as made:
        store.before = lambda method, path: method == "PUT" and "/manifests/" in path and DENIED
        become(stages, "second")
        wait_for(made.take_messages)
        become(stages, "third")
        weights = [(stages / stage / "checkpoints/weights.safetensors").read_bytes() for stage in ("second", "third")]
        states = [max((stages / stage).glob("checkpoints/state-*")).read_bytes() for stage in ("second", "third")]
        wait_for(lambda: weights[1] in (held := list(store.objects(url).values())) and states[0] not in held)
    assert contents(mirror.fetch(url, Path("back"))) == contents(stages / "first")


def test_an_old_head_leaves_a_newer_mirror_alone(stages, store, url):
    old = upload(url, become(stages, "first", "old"))
    with Mirror(url, old) as cut_off:
        wait_for(lambda: cut_off.lag_seconds == 0)
        mirror.fetch(url, Path("new"))
        upload(url, become(stages, "fork", "new"))
        objects = store.objects(url)
        become(stages, "third", "old")
        wait_for(lambda: any("gone on in another folder" in message for message in cut_off.take_messages()))
    with pytest.raises(UsageError, match="gone on in another folder"), Mirror(url, old):
        pass
    assert store.objects(url) == objects
    upload(f"{url}-other", old)


def test_a_head_that_stalls_in_an_upload_does_not_harm_its_successor(stages, store, url):
    old, stalled, go = upload(url, become(stages, "first", "old")), threading.Event(), threading.Event()

    def stall_one_manifest(method, path):
        if method == "PUT" and "/manifests/" in path and not stalled.is_set():
            stalled.set()
            go.wait()

    with Mirror(url, old):
        store.before = stall_one_manifest
        become(stages, "third", "old")
        assert stalled.wait(60)
        mirror.fetch(url, Path("new"))
        new = upload(url, become(stages, "fork", "new"))
        go.set()
    assert contents(mirror.fetch(url, Path("back"))) == contents(new)


def test_another_runs_mirror_is_never_written_over(stages, store, url):
    upload(url, become(stages, "first"))
    objects, other = store.objects(url), become(stages, "second", "other")
    with pytest.raises(UsageError, match="is taken"):
        mirror.check_free(url + "/")
    with pytest.raises(UsageError, match="holds another run"), Mirror(url, other):
        pass
    assert store.objects(url) == objects and mirror.url_of(other) is None
    mirror.check_free(f"{url}/inside")
    assert mirror.holds_run(url) and not mirror.holds_run(url[:-1]) and not store.objects(f"{url}/inside")


def test_a_damaged_checkpoint_does_not_replace_a_whole_one(stages, url, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.05)
    upload(url, become(stages, "first"))
    run = become(stages, "second")
    max(run.path.glob("checkpoints/replay/*")).write_bytes(b"rubbish" * 9)
    with Mirror(url, run) as made:
        assert "damaged" in wait_for(made.take_messages)[0]
    assert contents(mirror.fetch(url, Path("back"))) == contents(stages / "first")


def test_a_read_error_in_the_folder_only_delays_the_mirror(stages, url, monkeypatch):
    run, real, errors = become(stages, "first"), Path.read_bytes, [OSError(errno.ESTALE, "Stale file handle")]

    def read_bytes(path):
        if path.suffix == ".chunks" and errors:
            raise errors.pop()
        return real(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with Mirror(url, run) as made:
        assert "delayed: Cannot read" in wait_for(made.take_messages)[0]
    assert contents(mirror.fetch(url, Path("back"))) == contents(run)


def test_a_failed_download_leaves_nothing(stages, store, url):
    run = upload(url, become(stages, "first"))
    with pytest.raises(UsageError, match="is taken"):
        mirror.fetch(url, run.path)
    with pytest.raises(UsageError, match="holds no run"):
        mirror.fetch(f"{url}-none", Path("back"))
    Path("killed/.fetching/run").mkdir(parents=True)
    Path("killed/.fetching/run/config.toml").touch()
    assert contents(mirror.fetch(url, Path("killed"))) == contents(run)
    objects = store.objects(url)
    store.write(url, max(name for name in objects if name.startswith("blocks/")), b"rubbish")
    Path("empty").mkdir()
    for folder in "back", "empty":
        with pytest.raises(UsageError, match="is damaged"):
            mirror.fetch(url, Path(folder))
    assert not Path("back").exists() and not list(Path("empty").iterdir())


@pytest.mark.parametrize("name", ["../out.jsonl", "checkpoints/../../out.x", "{here}/out.jsonl", "my_module.py"])
def test_a_name_from_the_store_cannot_leave_the_folder(name, store, url, tmp_path):
    files = {"config.toml": [], name.format(here=tmp_path): []}
    text = json.dumps({"number": 1, "run": "a", "writer": "b", "files": files})
    store.write(url, manifest.manifest_name(1), text.encode())
    with pytest.raises(UsageError, match="is damaged"):
        mirror.fetch(url, Path("back"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bad", ["s3://", "ftp://a/b", "s3://key:marker@a/b", "s3://key:x/marker@a", "s3://a/b?key=marker", "s3://a/../b"]
)
def test_a_bad_url_is_refused_and_not_repeated(bad):
    with pytest.raises(UsageError, match="A mirror's URL") as caught:
        mirror.check_free(bad)
    assert "marker" not in str(caught.value)


def test_a_store_that_cannot_be_used_is_refused_with_the_cause(store, url, monkeypatch):
    def refusal(url=url):
        with pytest.raises(UsageError) as caught:
            mirror.check_free(url)
        assert "marker" not in "".join(traceback.format_exception(caught.value)).lower()
        return str(caught.value)

    assert "NoSuchBucket" in refusal("s3://absent/run")
    store.before = lambda method, path: method == "PUT" and DENIED
    assert "InvalidToken" in refusal()
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "ANSWER_SECONDS", 0.2)
        store.hang()
        assert "does not answer" in refusal()
    store.refuse()
    assert "cannot be reached" in refusal()
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint.replace("//", "//user:marker@"))
    refusal()
    for name in CREDENTIALS:
        monkeypatch.delenv(name)
    assert "no credentials" in refusal()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "[mirror]" in refusal()


def test_credentials_can_come_from_the_usual_file(url, monkeypatch, tmp_path):
    for name in CREDENTIALS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(".aws").mkdir()
    Path(".aws/credentials").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b\n")
    assert not mirror.holds_run(url)


def test_importing_it_loads_no_client():
    code = "import sys, qfleet.runs.mirror; print({'fsspec', 'botocore', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("status", [401, 403])
def test_googles_refusals_are_told_as_such(status):
    with pytest.raises(Exception, match="a secret") as refusal:
        validate_response(status, b"a secret", "bucket/run")
    assert bucket._cause(refusal.value) == "access is denied"


def test_the_end_gives_up_on_a_store_that_hangs(stages, store, url, monkeypatch):
    with Mirror(url, become(stages, "first")) as made:
        store.hang()
        monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.1)
        monkeypatch.setattr(bucket, "ANSWER_SECONDS", 0.2)
        began = time.monotonic()
    assert time.monotonic() - began < 10 and "may be behind" in made.take_messages()[-1]
    assert not list(Path("run").glob(".*"))


def test_ctrl_c_cuts_the_last_upload(stages, store, url):
    with pytest.raises(KeyboardInterrupt), Mirror(url, become(stages, "first")) as made:
        store.hang()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    assert "may be behind" in made.take_messages()[-1]
