"""Brings a mirror up to date with a run folder, so that it is whole at every moment."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from qfleet.common.errors import UsageError
from qfleet.runs import manifest
from qfleet.runs.bucket import Bucket, Outage
from qfleet.runs.checkpoints import Checkpoints
from qfleet.runs.files import Damaged, matching, read_sealed
from qfleet.runs.folder import Run
from qfleet.runs.manifest import Link, Manifest, block_digest, block_name, block_number, digest

_PINS = ".mirroring-"
_BESIDE_THE_STATE = (
    *("config.toml", "provenance.json", "status.json", "checkpoints/weights.safetensors"),
    *("checkpoints/best.safetensors", "checkpoints/step-*.safetensors", "tensorboard/events.*.qfleet"),
    *("metrics.jsonl", "episodes.jsonl", "fits.jsonl", "evaluations.jsonl", "events.jsonl"),
)


class Closed(Exception):
    """The run's lock may be gone, so nothing more is written."""


def _refuse_damage(message: str, _: int) -> None:
    raise Damaged(message)


class Uploader:
    """Its methods raise Outage for the store, Unreadable or OSError for the folder, and UsageError for a mirror that is
    not this folder's to write. Calling again after any of them is safe.
    """

    def __init__(self, bucket: Bucket, run: Run, link: Link) -> None:
        self._bucket, self._run, self._link = bucket, run, link
        self._writer, self._has_claimed = uuid.uuid4().hex, False
        self._digests: dict[str, tuple[tuple[int, int, int], list[str]]] = {}  # by file, with its inode, size and time
        self._closed = threading.Event()
        self.progress_at = 0.0  # when blocks last arrived

    def close(self) -> None:
        self._closed.set()
        self.unpin()

    def unpin(self) -> None:
        """Remove the links of an upload that was cut short."""
        for pins in self._run.path.glob(f"{_PINS}*"):
            shutil.rmtree(pins, ignore_errors=True)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise Closed

    def claim(self) -> Manifest:
        """Become the mirror's one writer, or make sure of still being it. Returns its manifest."""
        found, url = manifest.newest(self._bucket), self._bucket.url
        if found is None:
            data = self._run.config_path.read_bytes()
            self._bucket.put({(block := block_name(1, digest(data))): data})
            found = Manifest(number=1, run=self._link.run, writer=self._writer, files={"config.toml": [block]})
            self._commit(found, None)
        elif found.run != self._link.run:
            raise UsageError(f"{url} holds another run, and a mirror is never written over. Choose another --mirror.")
        elif found.writer != self._writer:
            if self._has_claimed or found.checkpoint not in (None, *self._link.checkpoints.get(url, ())):
                raise UsageError(
                    f"The run has gone on in another folder, and {url} holds that one, at step {found.steps:,}. To go "
                    f"on from there: qfleet resume {shlex.quote(url)}. "
                    f"To go on from {self._run.path}, give it another --mirror, "
                    f"or delete its {manifest.LINK_NAME}."
                )
            found = found.model_copy(update={"number": found.number + 1, "writer": self._writer})
            self._commit(found, found.checkpoint)
        self._has_claimed = True
        return found

    def _commit(self, new: Manifest, replaced: str | None) -> None:
        self._check_open()
        self._link.checkpoints[self._bucket.url] = [replaced, new.checkpoint]  # a crash could leave either
        self._link.write(self._run)
        self._bucket.create(manifest.manifest_name(new.number), new.model_dump_json().encode())

    def update(self, old: Manifest) -> int:
        """Add the newest checkpoint to the mirror that `claim` gave, and drop what it replaces. Returns its step."""
        number, stored = old.number + 1, manifest.blocks_in(self._bucket)
        with self._pinned() as (pins, state_name, steps):
            digests = self._read(pins)
            usable = {block_digest(name): name for name in old.blocks & stored}
            files = {name: [usable.get(one) or block_name(number, one) for one in own] for name, own in digests.items()}
            checkpoint = state_name and digest("".join(digests[state_name]).encode())
            if checkpoint is None and old.checkpoint is not None:
                raise Damaged(f"{self._run.path} has lost its checkpoints.")
            new = Manifest(
                number=number, run=old.run, writer=self._writer, steps=steps, checkpoint=checkpoint, files=files
            )
            stored -= self._prune(stored - old.blocks - new.blocks, number)  # left by uploads that failed
            self._send(pins, new, stored)
        if new.files == old.files:
            new = old
        else:
            self._commit(new, old.checkpoint)
        manifests = manifest.manifests_in(self._bucket)
        if manifests[-1:] != [manifest.manifest_name(new.number)]:  # and that one may need what this replaced
            raise Outage("another process has written there")
        self._bucket.delete(manifests[:-1])
        self._prune(stored - new.blocks, number)
        return steps

    def _prune(self, blocks: set[str], number: int) -> set[str]:
        self._check_open()
        self._bucket.delete(own := {name for name in blocks if block_number(name) <= number})
        return own

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[tuple[Path, str | None, int]]:
        """A folder of hard links to all that a resume needs, which so outlive the run's pruning; the name of its
        newest state; and that state's step.
        """
        self._check_open()
        with tempfile.TemporaryDirectory(prefix=_PINS, dir=self._run.path, ignore_cleanup_errors=True) as folder:
            pins = Path(folder)
            (pins / "checkpoints" / "replay").mkdir(parents=True)
            (pins / "tensorboard").mkdir()
            needed, steps = self._needed()
            for name in needed:
                try:
                    os.link(self._run.path / name, pins / name)
                except FileNotFoundError:
                    raise Damaged(f"{self._run.path / name} is missing.") from None
            for path in (path for pattern in _BESIDE_THE_STATE for path in matching(self._run.path / pattern)):
                with contextlib.suppress(FileNotFoundError):  # weights that were thinned out just now
                    os.link(path, pins / path.relative_to(self._run.path))
            yield pins, needed[0] if needed else None, steps

    def _needed(self) -> tuple[list[str], int]:
        """The files of the newest checkpoint, its state first, and of the one from before the budget; and its step."""
        checkpoints = Checkpoints(self._run, _refuse_damage)
        try:
            latest = checkpoints.latest()
        except UsageError as error:
            raise Damaged(str(error)) from None
        if latest is None:
            return [], 0
        states = [latest]
        if latest["before_budget"] is not None:
            with contextlib.suppress(Damaged):  # a resume does without it
                states.append(checkpoints.read(latest["before_budget"]))
        names = [f"checkpoints/state-{state['number']:08}.qfleet" for state in states]
        for shard in (shard for state in states for shard in state["shards"]):
            names += [f"checkpoints/replay/{Path(name).name}" for name, _, _ in shard["segments"]]
        return list(dict.fromkeys(names)), latest["steps"]

    def _read(self, pins: Path) -> dict[str, list[str]]:
        """The digests of each file's blocks."""
        found = (path.relative_to(pins).as_posix() for path in pins.rglob("*"))
        names = sorted(name for name in found if re.fullmatch(manifest.FILE_NAME, name))
        for name in names:
            self._check_open()
            stat = (pins / name).stat()
            stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns
            if name in self._digests and self._digests[name][0] == stamp:
                continue
            if name.endswith(".chunks"):  # a damaged checkpoint must not replace a whole one
                read_sealed(pins / name)
            with (pins / name).open("rb") as file:
                self._digests[name] = stamp, [digest(file.read(size)) for size in _sizes(stat.st_size)]
        self._digests = {name: self._digests[name] for name in names}
        return {name: digests for name, (_, digests) in self._digests.items()}

    def _send(self, pins: Path, new: Manifest, stored: set[str]) -> None:
        missing = {}
        for name, blocks in new.files.items():
            for index, (block, size) in enumerate(zip(blocks, _sizes(self._digests[name][0][1]), strict=True)):
                if block not in stored:
                    missing[block] = name, index * manifest.BLOCK_BYTES, size
        order = list(missing)
        for start in range(0, len(order), manifest.BLOCKS_AT_ONCE):
            self._check_open()
            batch = {}
            for block in order[start : start + manifest.BLOCKS_AT_ONCE]:
                name, offset, size = missing[block]
                with (pins / name).open("rb") as file:
                    batch[block] = os.pread(file.fileno(), size, offset)
                if digest(batch[block]) != block_digest(block):  # a log that a resume has cut back
                    raise Damaged(f"{self._run.path / name} changed while it was read.")
            self._bucket.put(batch)
            self.progress_at = time.monotonic()


def _sizes(total: int) -> list[int]:
    return [min(manifest.BLOCK_BYTES, total - start) for start in range(0, total, manifest.BLOCK_BYTES)]
