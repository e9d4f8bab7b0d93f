"""The weights file: safetensors, with the task and the counters as JSON in its metadata."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from gymnasium.spaces import Box, Discrete

from qfleet.common.errors import UsageError
from qfleet.common.messages import Arrays
from qfleet.common.task import ObservationSpace, Task
from qfleet.runs import files
from qfleet.runs.files import Damaged

_NETWORK = "network/"


class Weights(NamedTuple):
    arrays: Arrays
    task: Task
    steps: int
    updates: int


def _checksum(tensors: Arrays, header: dict[str, Any]) -> int:
    """From format 2 on, it covers the rest of the header too."""
    facts = {name: fact for name, fact in header.items() if name != "crc32"}
    start = zlib.crc32(json.dumps(facts).encode()) if header["format"] > 1 else 0
    return zlib.crc32(b"".join(tensors[name].tobytes() for name in sorted(tensors)), start)


def save(path: Path, weights: Weights) -> None:
    files.write_atomically(path, to_bytes(weights))


def to_bytes(weights: Weights) -> bytes:
    task, space = weights.task, weights.task.observations
    tensors = {_NETWORK + name: np.asarray(array, order="C") for name, array in weights.arrays.items()}
    facts = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    if isinstance(space, Discrete):
        facts["observations"] = {"n": int(space.n), "start": int(space.start)}
    else:
        facts["observations"] = None
        tensors |= {"observations/low": space.low.copy(), "observations/high": space.high.copy()}
    header = {"format": files.FORMAT_VERSION, "task": facts, "steps": weights.steps, "updates": weights.updates}
    header["crc32"] = _checksum(tensors, header)
    return safetensors.numpy.save(tensors, {"qfleet": json.dumps(header)})


def load(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["qfleet"])
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        files.check_format(path, header["format"])
        whole = header["crc32"] == _checksum(tensors, header)
    except UsageError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        raise Damaged(f"{path} is damaged, or is not a qfleet weights file: {error}.") from None
    if not whole:
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    space: ObservationSpace
    if header["task"]["observations"]:
        space = Discrete(**header["task"]["observations"])
    else:
        space = Box(tensors["observations/low"], tensors["observations/high"], dtype=tensors["observations/low"].dtype)
    arrays = {name.removeprefix(_NETWORK): array for name, array in tensors.items() if name.startswith(_NETWORK)}
    facts: Any = {name: tuple(fact) if isinstance(fact, list) else fact for name, fact in header["task"].items()}
    return Weights(arrays, Task(**facts | {"observations": space}), header["steps"], header["updates"])
