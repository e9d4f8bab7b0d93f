"""Nearest neighbours, found once for all the fits on the same data."""

import math
from typing import Any

import numpy as np

from qfleet.common.hardware import usable_cores
from qfleet.common.messages import Arrays
from qfleet.common.regressors.base import checked

_ROWS_AT_ONCE = 65_536


class Neighbours:
    """The mean label of the nearest `neighbours` distinct points, each weighted by its rows; or of the point itself,
    where the data has it. By default they number a twentieth of the root of the points, and at least 5."""

    def __init__(self, neighbours: int | None = None) -> None:
        self._wanted = checked("neighbours", neighbours, 1)

    def _index(self, points: np.ndarray, rows: np.ndarray) -> None:
        from scipy.spatial import KDTree

        self._points, self._rows, self._tree = points, rows, KDTree(points)
        self._count = min(len(points), self._wanted or max(5, round(math.sqrt(len(points)) / 20)))

    def _weights(self, features: np.ndarray) -> Any:
        """Sparse [queries, points]; each row sums to 1."""
        from scipy.sparse import csr_array

        nearest = np.empty((len(features), self._count), np.int32)
        weights, workers = np.empty(nearest.shape), usable_cores() if len(features) > 1024 else 1
        for first in range(0, len(features), _ROWS_AT_ONCE):
            block = slice(first, first + _ROWS_AT_ONCE)
            distances, nearest[block] = self._tree.query(features[block], range(1, self._count + 1), workers=workers)
            weights[block] = np.where(distances[:, :1] == 0, distances == 0, self._rows[nearest[block]])
        weights /= weights.sum(1, keepdims=True)
        starts = np.arange(0, nearest.size + 1, self._count)
        return csr_array((weights.ravel(), nearest.ravel(), starts), shape=(len(features), len(self._points)))

    def prepare(self, inputs: np.ndarray, queries: np.ndarray, rng: np.random.Generator) -> None:
        points, self._point_of_row, rows = np.unique(inputs, axis=0, return_inverse=True, return_counts=True)
        self._index(points, rows)
        self._query_weights = self._weights(queries)

    def fit(self, labels: np.ndarray, restructure: bool) -> np.ndarray:
        self._values = np.bincount(self._point_of_row, labels) / self._rows
        return self._query_weights @ self._values

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._weights(features) @ self._values

    def arrays(self) -> Arrays:
        return {"points": self._points, "rows": self._rows, "values": self._values}

    def load(self, arrays: Arrays, features: int) -> None:
        self._index(arrays["points"], arrays["rows"])
        self._values = arrays["values"]
