"""The chunk: a short run of one game's steps that needs nothing outside itself. It is never changed once made.

A chunk is a msgpack array of five binary fields and a map for optional ones. Numbers are little-endian.

    header   uint16 [length, compressed]
    actions  uint16 [steps]
    rewards  float32 [steps], unclipped
    flags    uint8 [steps]
    frames   [stack + steps] frames, as one LZ4 block if compressed

It holds `length` transitions. The `steps - length` further steps are its look-ahead, for n-step returns; they are
transitions of the next chunk. Step t saw frames t to t + stack - 1. A game's end is always a chunk's last step.
"""

import lz4.block
import msgpack
import numba
import numpy as np

TERMINATED, TRUNCATED, LIFE_LOST = 1, 2, 4
MAX_ACTIONS = 2**16
MAX_FRAME_BYTES = 2**30  # for all the frames of a chunk: half of what an LZ4 block can hold


def encode(
    length: int, actions: np.ndarray, rewards: np.ndarray, flags: np.ndarray, frames: np.ndarray, compress: bool
) -> bytes:
    """A chunk from contiguous arrays of the types above; `frames` is uint8 [stack + steps, frame bytes]."""
    header = np.array([length, compress], np.uint16)
    block = lz4.block.compress(frames.data, store_size=False) if compress else frames.tobytes()
    return msgpack.packb([header.tobytes(), actions.tobytes(), rewards.tobytes(), flags.tobytes(), block, {}])


@numba.njit(inline="always")
def _binary(chunk: np.ndarray, at: int) -> tuple[np.ndarray, int]:
    """The msgpack bin 8, 16 or 32 that starts at `at`, and where the next field starts."""
    start = at + 1 + (1 << (chunk[at] - 0xC4))
    size = 0
    for k in range(at + 1, start):
        size = size * 256 + chunk[k]
    return chunk[start : start + size], start + size


@numba.njit(cache=True, nogil=True)
def fields(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Views of the header, actions, rewards, flags and frames of a chunk given as uint8."""
    header, at = _binary(chunk, 1)
    actions, at = _binary(chunk, at)
    rewards, at = _binary(chunk, at)
    flags, at = _binary(chunk, at)
    frames, at = _binary(chunk, at)
    return header.view(np.uint16), actions.view(np.uint16), rewards.view(np.float32), flags, frames
