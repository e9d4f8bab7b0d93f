"""The weights file: safetensors, with the task and the counters as JSON in its metadata."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from gymnasium.spaces import Box, Discrete

from qfleet.common.errors import UsageError
from qfleet.common.messages import Arrays
from qfleet.common.task import ObservationSpace, Task
from qfleet.runs.files import write_atomically

FORMAT_VERSION = 2
_NETWORK = "network/"


class Weights(NamedTuple):
    arrays: Arrays
    task: Task
    steps: int
    updates: int


def _checksum(tensors: Arrays) -> int:
    return zlib.crc32(b"".join(tensors[name].tobytes() for name in sorted(tensors)))


def save(path: Path, weights: Weights) -> None:
    task, space = weights.task, weights.task.observations
    tensors = {_NETWORK + name: np.asarray(array, order="C") for name, array in weights.arrays.items()}
    facts = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    if isinstance(space, Discrete):
        facts["observations"] = {"n": int(space.n), "start": int(space.start)}
    else:
        facts["observations"] = None
        tensors |= {"observations/low": space.low.copy(), "observations/high": space.high.copy()}
    header = {"format": FORMAT_VERSION, "task": facts, "steps": weights.steps, "updates": weights.updates}
    header["crc32"] = _checksum(tensors)
    write_atomically(path, safetensors.numpy.save(tensors, {"qfleet": json.dumps(header)}))


def load(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["qfleet"])
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or is not a qfleet weights file: {error}") from None
    if header["format"] > FORMAT_VERSION:
        raise UsageError(f"{path} has format {header['format']}; this qfleet reads up to {FORMAT_VERSION}. Upgrade it.")
    if header["crc32"] != _checksum(tensors):
        raise UsageError(f"{path} is damaged: its checksum does not match.")
    space: ObservationSpace
    if header["task"]["observations"]:
        space = Discrete(**header["task"]["observations"])
    else:
        space = Box(tensors["observations/low"], tensors["observations/high"], dtype=tensors["observations/low"].dtype)
    arrays = {name.removeprefix(_NETWORK): array for name, array in tensors.items() if name.startswith(_NETWORK)}
    facts: Any = {name: tuple(fact) if isinstance(fact, list) else fact for name, fact in header["task"].items()}
    return Weights(arrays, Task(**facts | {"observations": space}), header["steps"], header["updates"])
