"""One supervisor at a time. The kernel holds the lock, so it ends with its process however that ends."""

import contextlib
import fcntl
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from qfleet.common.errors import UsageError

_NAME = "lock"
_TRIES, _PAUSE_SECONDS = 20, 0.05  # `is_held` takes the lock for an instant


def _take(file: IO[Any], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    try:
        file = (folder / _NAME).open("a")
    except OSError as error:
        raise UsageError(f"Cannot write in the run folder {folder}: {error.strerror}.") from None
    with file:
        for _ in range(_TRIES):
            if _take(file, fcntl.LOCK_EX):
                break
            time.sleep(_PAUSE_SECONDS)
        else:
            path = shlex.quote(str(folder))
            raise UsageError(f"The run in {folder} is already running. To end it: qfleet stop {path}")
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # also for any process that a user's code has forked


def is_held(folder: Path) -> bool:
    try:
        with (folder / _NAME).open() as file:
            return not _take(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
