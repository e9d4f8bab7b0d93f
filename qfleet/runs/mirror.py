"""Keeps a copy of a run's newest checkpoint in object storage, and makes a run folder from that copy."""

import contextlib
import os
import queue
import shlex
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from qfleet.common.config import Config
from qfleet.common.errors import UsageError
from qfleet.runs import folder as folders
from qfleet.runs import lock, manifest
from qfleet.runs.bucket import Bucket, Outage
from qfleet.runs.files import Damaged, Unreadable
from qfleet.runs.folder import Run
from qfleet.runs.manifest import LINK_NAME, Link, Manifest
from qfleet.runs.upload import Closed, Uploader

LOOK_SECONDS = 0.25
START_SECONDS = 3.0  # that a start waits to hear whether the mirror is its own
PATIENCE_SECONDS = 10.0  # that the end waits without progress
LONGEST_PAUSE_SECONDS = 15.0
_TRIES_OF_THE_FOLDER = 3  # a save or a resume can change it under a reader
_DRAFT = ".fetching"


def is_url(text: object) -> bool:
    return isinstance(text, str) and "://" in text


def url_of(run: Run) -> str | None:
    link = Link.read(run)
    return link.url if link else None


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[Bucket]:
    bucket = Bucket(url)
    try:
        yield bucket
    except Outage as outage:
        raise UsageError(f"Cannot use the mirror {bucket.url}: {outage}.") from None


def holds_run(url: str) -> bool:
    with _reaching(url) as bucket:
        return bool(manifest.manifests_in(bucket))


def check_free(url: str) -> None:
    """That a new run can have `url` as its mirror."""
    with _reaching(url) as bucket:
        if manifest.manifests_in(bucket):
            raise UsageError(
                f"The mirror {bucket.url} is taken, and train never writes over one. Choose another, or go on with "
                f"its run: qfleet resume {shlex.quote(bucket.url)}"
            )
        bucket.create(probe := f"manifests/probe-{uuid.uuid4().hex}", b"")
        bucket.delete([probe])


def config_in(url: str) -> Config | None:
    """That of the mirrored run, if there is one."""
    with _reaching(url) as bucket, tempfile.TemporaryDirectory() as scratch:
        if (found := manifest.newest(bucket)) is None:
            return None
        _download(bucket, {"config.toml": found.files["config.toml"]}, Path(scratch))
        return Run(scratch).config


def fetch(url: str, folder: Path | None = None) -> Run:
    """Download the mirrored run into `folder`, which is new or empty, or into a new one under ./runs."""
    with _reaching(url) as bucket:
        if (found := manifest.newest(bucket)) is None:
            raise UsageError(f"{bucket.url} holds no run.")
        is_new = folder is None or not folder.exists()
        try:
            folder = folder or folders.fresh_folder(bucket.url.rpartition("/")[2])
            _check_empty(folder)
            (folder / _DRAFT).mkdir(parents=True, exist_ok=True)
            with lock.held(folder / _DRAFT):
                _fill(folder, bucket, found, is_new)
        except OSError as error:
            raise UsageError(f"Cannot download into {folder or 'runs'}: {error.strerror}.") from None
    return Run(folder)


def _check_empty(folder: Path) -> None:
    if not (folder.is_dir() and [path.name for path in folder.iterdir()] == [_DRAFT]):  # a killed download leaves it
        folders.check_free(folder)


def _fill(folder: Path, bucket: Bucket, found: Manifest, is_new: bool) -> None:
    draft = folder / _DRAFT / "run"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        _download(bucket, found.files, draft)
        _check_empty(folder)  # it may have been taken meanwhile
        Link(url=bucket.url, run=found.run, checkpoints={bucket.url: [found.checkpoint]}).write(Run(draft))
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.toml"):  # which makes it a run
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _download(bucket: Bucket, files: dict[str, list[str]], into: Path) -> None:
    order, step = [block for blocks in files.values() for block in blocks], manifest.BLOCKS_AT_ONCE
    batches = (manifest.read_blocks(bucket, order[start : start + step]) for start in range(0, len(order), step))
    arriving = (data for batch in batches for data in batch)
    for name, blocks in files.items():
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        with (into / name).open("xb") as file:
            file.writelines(next(arriving) for _ in blocks)
            file.flush()
            os.fsync(file.fileno())


class Mirror:
    """Enter it under the run's lock. A thread then uploads each checkpoint, or the newest where they come faster.

    Entering raises UsageError if the store says in time that the mirror is not this folder's. Leaving uploads the rest.
    """

    def __init__(self, url: str, run: Run) -> None:
        self._bucket, self._run, self._link_before = Bucket(url), run, Link.read(run)
        self.url = self._bucket.url
        link = self._link_before or Link(url=self.url, run=uuid.uuid4().hex)
        self._link = link.model_copy(update={"url": self.url}, deep=True)
        self._uploader = Uploader(self._bucket, run, self._link)
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._heard, self._ending, self._gone = threading.Event(), threading.Event(), threading.Event()
        self._done = threading.Event()  # Ctrl-C in a thread's `join` would mark it as ended
        self._refusal: UsageError | None = None
        self._failed_at = 0.0  # 0 once it has caught up
        self._began = time.time()
        self._saves: set[float] = set()  # the times of the checkpoints that wait
        self._mirrored_until = 0.0
        self._looking = threading.Lock()
        self.is_behind = False  # once it is left: whether that gave up on the last upload

    def take_messages(self) -> list[str]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    @property
    def lag_seconds(self) -> float:
        """How long the oldest checkpoint that is newer than the mirror has waited, in this start of the run."""
        saves = self._waiting()
        return max(0.0, time.time() - max(min(saves), self._began)) if saves else 0.0

    def _waiting(self) -> set[float]:
        times = set(map(_changed_at, self._run.weights_path.parent.glob("state-*.qfleet")))
        with self._looking:
            self._saves = {saved for saved in self._saves | times if saved > self._mirrored_until}
            return self._saves

    def __enter__(self) -> Self:
        try:
            self._link.write(self._run)
        except OSError as error:
            raise UsageError(f"Cannot write in the run folder {self._run.path}: {error.strerror}.") from None
        self._uploader.unpin()
        threading.Thread(target=self._work, name="qfleet-mirror", daemon=True).start()
        try:
            self._heard.wait(START_SECONDS)
            if self._refusal:
                self._forget_url()
                raise self._refusal
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._ending.set()
            if not (kind and issubclass(kind, KeyboardInterrupt)):
                self._wait_for_the_rest()
        finally:
            self.is_behind = not self._done.is_set()
            if self.is_behind:
                self._messages.put(f"The mirror {self.url} may be behind. It catches up when the run is resumed.")
            self._close()

    def _forget_url(self) -> None:
        self.take_messages()
        if self._link_before:
            self._link_before.write(self._run)
        else:
            (self._run.path / LINK_NAME).unlink()

    def _close(self) -> None:
        self._gone.set()
        self._uploader.close()

    def _wait_for_the_rest(self) -> None:
        ended = answered = time.monotonic()
        while not self._done.wait(LOOK_SECONDS):
            progress = max(ended, self._uploader.progress_at)
            if time.monotonic() - max(progress, answered) > PATIENCE_SECONDS:
                if self._failed_at > progress or not self._answers():
                    return
                answered = time.monotonic()  # the link is slow, and the transfer has its own deadline

    def _answers(self) -> bool:
        try:
            return holds_run(self.url)
        except UsageError:
            return False

    def _work(self) -> None:
        pause = LOOK_SECONDS
        while not self._gone.is_set():
            is_last, weights_at = self._ending.is_set(), _changed_at(self._run.weights_path)
            try:
                self._catch_up()
            except Closed:
                return
            except Exception as error:
                if isinstance(error, UsageError) and not isinstance(error, Unreadable):
                    self._messages.put(f"Mirroring has stopped. {error}")
                    self._refusal = error
                    self._heard.set()
                    break
                self._note_trouble(error)
                self._pause(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
                continue
            if is_last:
                break
            pause = LOOK_SECONDS
            while not (self._waiting() or weights_at != _changed_at(self._run.weights_path) or self._rest()):
                pass
            self._rest()  # the weights are written just after the state
        self._done.set()

    def _rest(self) -> bool:
        """Returns whether the run has ended."""
        return self._ending.wait(LOOK_SECONDS) or self._gone.is_set()

    def _pause(self, seconds: float) -> None:
        self._gone.wait(LOOK_SECONDS)
        for _ in range(round(seconds / LOOK_SECONDS)):
            self._waiting()  # which notes each checkpoint before it is pruned
            if self._rest():
                return

    def _catch_up(self) -> None:
        for tries_left in reversed(range(_TRIES_OF_THE_FOLDER)):
            claimed = self._uploader.claim()
            self._heard.set()
            until = max(self._waiting(), default=self._mirrored_until)
            try:
                steps = self._uploader.update(claimed)
                break
            except Damaged:
                if not tries_left:
                    raise
        self._mirrored_until = until
        if self._failed_at:
            self._messages.put(f"The mirror {self.url} has caught up, to step {steps:,}.")
        self._failed_at = 0.0

    def _note_trouble(self, error: Exception) -> None:
        cause = str(error).rstrip(".")
        if not self._failed_at:
            self._messages.put(f"The mirror {self.url} is delayed: {cause}. It is tried again in the background.")
        self._failed_at = time.monotonic()
        self._heard.set()


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
