"""Files that a crash leaves either as they were or whole, and whose damage is noticed."""

import os
import struct
import zlib
from pathlib import Path
from typing import Any

from qfleet.common import encoding
from qfleet.common.errors import UsageError

FORMAT_VERSION = 2
_HEAD = struct.Struct("<8sII")  # the mark, the format, and the CRC-32 of the format and the body
_MARK = b"qfleet\r\n"


class Unreadable(UsageError):
    """A file could not be read just now. It may be whole, so nothing may go on as if it were lost."""


class Damaged(Unreadable):
    """A file is missing, or is not what was written."""


def check_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}; this qfleet reads up to {FORMAT_VERSION}. Upgrade it.")


def write_atomically(path: Path, *parts: bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # or a power cut could keep a later file and lose this one
    finally:
        os.close(folder)


def write_sealed(path: Path, state: Any) -> None:
    body = encoding.encode(state)
    write_atomically(path, _HEAD.pack(_MARK, FORMAT_VERSION, zlib.crc32(body, FORMAT_VERSION)), body)


def read_sealed(path: Path) -> Any:
    try:
        data = memoryview(path.read_bytes())
        mark, version, checksum = _HEAD.unpack(data[: _HEAD.size])
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from None
    except struct.error as error:
        raise Damaged(f"{path} is damaged: {error}.") from None
    if mark != _MARK or checksum != zlib.crc32(data[_HEAD.size :], version):
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    check_format(path, version)
    return encoding.decode(data[_HEAD.size :])


def exists(path: Path) -> bool:
    """Raises OSError where it cannot tell. pathlib would answer no, and what is there would be written over."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def matching(pattern: Path) -> list[Path]:
    """With wildcards in its name alone. Unlike `glob`, it raises OSError for a folder that cannot be read."""
    try:
        return [path for path in pattern.parent.iterdir() if path.match(pattern.name)]
    except FileNotFoundError:
        return []
