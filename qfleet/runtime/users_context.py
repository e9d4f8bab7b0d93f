"""What a worker needs to run the user's code as the supervisor would, on this machine or on another."""

import os
import sys
import sysconfig
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

from qfleet.common import usercode
from qfleet.common.config import Config
from qfleet.common.errors import UsageError
from qfleet.common.imports import loading_torch
from qfleet.runs.folder import package_versions
from qfleet.runtime.local_ray import Environment, set_environment

LARGEST_FILE_BYTES, MOST_BYTES = 10**7, 10**8

Files = dict[str, dict[str, bytes]]  # by the folder that they are imported from, and their path in it


def _files_of(package: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(package, followlinks=True):
        is_apart = "pyvenv.cfg" in names or {"config.toml", "provenance.json"} <= set(names)  # or a run
        inner[:] = [] if is_apart else [name for name in inner if not name.startswith((".", "__pycache__"))]
        yield from (Path(folder, name) for name in sorted(names) if not (is_apart or name.startswith(".")))


def _is_installed(path: Path) -> bool:
    in_library = path.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def users_files() -> Files:
    """The packages that are imported but not installed, whole; and such modules, with the modules beside them."""
    wanted: set[tuple[Path, Path]] = set()
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if "." in name or name == "qfleet" or not spec or spec.name != name:
            continue
        for place in map(Path, spec.submodule_search_locations or [spec.origin] * spec.has_location):
            if place.exists() and not _is_installed(place):
                paths = _files_of(place) if place.is_dir() else [place, *place.parent.glob("*.py")]
                wanted |= {(place.parent, path) for path in paths if path.is_file()}
    sizes = {pair: size for pair in sorted(wanted) if (size := pair[1].stat().st_size) <= LARGEST_FILE_BYTES}
    if sum(sizes.values()) > MOST_BYTES:
        raise UsageError(
            f"Your modules and their files take {sum(sizes.values()) / 1e6:,.0f} MB, and at most "
            f"{MOST_BYTES / 1e6:g} MB is sent to the nodes. Move the data out, or install them on every node."
        )
    files: Files = {}
    for root, path in sizes:
        files.setdefault(str(root.absolute()), {})[str(path.relative_to(root))] = path.read_bytes()
    return files


def _unpacked(root: Path, files: dict[str, bytes], scratch: str | None) -> str:
    """The folder itself where this node has the very same files, so that what lies around them is found too."""
    if all(os.access(root / name, os.R_OK) and (root / name).read_bytes() == data for name, data in files.items()):
        return str(root)
    copy = tempfile.mkdtemp(prefix="qfleet-code-", dir=scratch)
    for name, data in files.items():
        Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
        Path(copy, name).write_bytes(data)
    return copy


def versions() -> dict[str, str]:
    """Without their builds, which rightly differ between CPU and GPU nodes. qfleet's has a checksum of its code."""
    found = {name: version.partition("+")[0] for name, version in package_versions().items()}
    code = sorted(path for path in _files_of(Path(__file__).parents[1]) if path.suffix == ".py")
    return found | {"qfleet": f"{found['qfleet']} ({zlib.crc32(b''.join(map(Path.read_bytes, code))):08x})"}


class UsersContext(NamedTuple):
    environment: Environment
    import_path: list[str]
    before_libraries: int  # how many of its entries are
    objects: bytes  # unpickled only once the import path is set
    files: Files | None  # None on one machine

    @classmethod
    def capture(cls, config: Config, for_cluster: bool) -> UsersContext:
        objects = usercode.packed(config.code_names, config.env.id)
        entry = getattr(gym.registry.get(config.env.id), "entry_point", "gymnasium.")
        own_code = any(map(usercode.is_name, config.code_names)) or not str(entry).startswith("gymnasium.")
        files = None if not for_cluster else users_files() if own_code else {}
        path = [Path(entry).absolute() for entry in sys.path]
        first_library = next((k for k, entry in enumerate(path) if _is_installed(entry)), 0)
        return cls({}, list(map(str, path)), first_library, objects, files)

    def install(self, scratch: str | None = None) -> None:
        set_environment(self.environment)
        moved = {root: _unpacked(Path(root), files, scratch) for root, files in (self.files or {}).items()}
        path = [moved.get(entry, entry) for entry in (*self.import_path, *moved)]
        first = path if self.files is None else path[: self.before_libraries]  # a node has libraries of its own
        sys.path[:] = dict.fromkeys([*first, *sys.path, *path])
        with loading_torch():
            usercode.unpack(self.objects)
