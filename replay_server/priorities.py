"""Proportional prioritisation (Schaul et al. 2016) over a sum tree."""

import numba
import numpy as np

_SMALLEST_ERROR = 1e-3  # so that every transition can still be drawn


def from_errors(errors: np.ndarray, exponent: float) -> np.ndarray:
    return (np.abs(errors, dtype=np.float64) + _SMALLEST_ERROR) ** exponent


@numba.njit(cache=True)
def _set(nodes: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    for k in range(len(leaves)):
        node = leaves[k]
        nodes[node] = values[k]
        while node > 1:
            node //= 2
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]  # summed afresh, so that no rounding builds up


@numba.njit(cache=True)
def _find(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    first_leaf = len(nodes) // 2
    slots = np.empty(len(points), np.int64)
    for k in range(len(points)):
        node, point = 1, points[k]
        while node < first_leaf:
            node *= 2
            if point >= nodes[node] and nodes[node + 1] > 0:
                point -= nodes[node]
                node += 1
        slots[k] = node - first_leaf
    return slots


class SumTree:
    """Node i is the sum of nodes 2i and 2i + 1, and the slots are the last `capacity` nodes."""

    SLOT_BYTES = 16

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._nodes = np.zeros(2 * capacity)

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes[slots + self._capacity]

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Where a slot is repeated, its last priority counts."""
        if not (np.isfinite(priorities) & (priorities >= 0)).all():
            raise ValueError("Priorities should be finite and not negative.")
        _set(self._nodes, slots + self._capacity, priorities)

    def find(self, points: np.ndarray) -> np.ndarray:
        """The slot at each point from 0 to `total`, which is never one with a priority of zero."""
        return _find(self._nodes, points)
