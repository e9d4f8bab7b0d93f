"""Extremely randomised trees (Geurts et al. 2006): grown by scikit-learn, and then kept as plain arrays."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from qfleet.common.hardware import usable_cores
from qfleet.common.messages import Arrays
from qfleet.common.regressors.base import checked

_MOST_ROWS_TO_GROW_ON = 100_000  # the leaves average all rows
_FEWEST_ROWS_TO_JUDGE, _MOST_ROWS_TO_JUDGE = 20, 10_000
_ROWS_FOR_A_LARGER_LEAF = 7000
_ROWS_FOR_A_THREAD = 4096
_ROWS_TOGETHER = 16  # go down a tree in step, so that none waits for another's branch


@numba.njit(cache=True, nogil=True)
def _descend(
    features: np.ndarray, roots: np.ndarray, nodes: np.ndarray, thresholds: np.ndarray, out: np.ndarray, rows: slice
) -> None:
    """Fill `out` [trees, rows] with leaves, counted from their roots. `nodes` is feature, left and right child."""
    at = np.empty(_ROWS_TOGETHER, np.uint32)
    for tree in range(len(roots)):
        for first in range(rows.start, rows.stop, _ROWS_TOGETHER):
            block, moved = features[first : min(first + _ROWS_TOGETHER, rows.stop)], True
            at[:] = roots[tree]
            while moved:
                moved = False
                for k in range(len(block)):
                    node = at[k]
                    at[k] = nodes[node, np.uint32(1 + (block[k, nodes[node, 0]] > thresholds[node]))]
                    moved |= at[k] != node
            for k in range(len(block)):
                out[tree, first + k] = at[k] - roots[tree]


@numba.njit(cache=True, nogil=True)
def _average(leaves: np.ndarray, roots: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(shares))
    for tree in range(len(roots)):
        own = sums[roots[tree] :]
        for row in range(len(labels)):
            own[leaves[tree, row]] += labels[row]
    return sums * shares


@numba.njit(cache=True, nogil=True)
def _read(leaves: np.ndarray, roots: np.ndarray, values: np.ndarray, out: np.ndarray, rows: slice) -> None:
    sums = out[rows]
    for tree in range(len(roots)):
        own, found = values[roots[tree] :], leaves[tree, rows]
        for k in range(len(sums)):
            sums[k] += own[found[k]]


def _over_rows(count: int, kernel: Callable[..., None], *arguments: np.ndarray) -> None:
    threads = 1 if count < 2 * _ROWS_FOR_A_THREAD else min(usable_cores(), count // _ROWS_FOR_A_THREAD)
    if threads == 1:
        kernel(*arguments, slice(0, count))
        return
    with ThreadPoolExecutor(threads) as pool:
        shares = (slice(count * k // threads, count * (k + 1) // threads) for k in range(threads))
        list(pool.map(lambda rows: kernel(*arguments, rows), shares))


def _like_a_table(inputs: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each point has one label, and the points either recur or fill a good part of a grid."""
    points, point_of_row = np.unique(inputs, axis=0, return_inverse=True)
    means = np.bincount(point_of_row, labels) / np.bincount(point_of_row)
    cells = math.prod(len(np.unique(column)) for column in points.T)
    evenly = all(np.ptp(gaps) < 0.01 * gaps.min() for c in points.T if len(gaps := np.diff(np.unique(c))))
    same = np.abs(labels - means[point_of_row]).max() <= 1e-6 * np.abs(labels).max()
    return bool(same and (2 * len(points) <= len(inputs) or (evenly and cells <= 4 * len(inputs))))


def _suited_min_split(inputs: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> int:
    """From as small as the model's size allows, tripled while that lowers a small forest's out-of-bag error.

    The maximum in the labels turns fitted noise into bias, so noisy labels need larger leaves.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    if len(labels) < _FEWEST_ROWS_TO_JUDGE or _like_a_table(inputs, labels):
        return 2
    size, best, seed = max(2, len(labels) // _ROWS_FOR_A_LARGER_LEAF), -np.inf, int(rng.integers(2**32))
    some = slice(_MOST_ROWS_TO_JUDGE)
    for candidate in (size * 3**power for power in range(6)):
        forest = ExtraTreesRegressor(24, min_samples_split=candidate, bootstrap=True, oob_score=True, random_state=seed)
        with warnings.catch_warnings(action="ignore"):  # a row may be in every bag
            score = forest.fit(inputs[some], labels[some]).oob_score_
        if not score > best:
            break
        size, best = candidate, score
    return size


class Trees:
    """A node with fewer than `min_split` rows is a leaf. By default that suits the noise in the labels."""

    def __init__(self, trees: int = 50, min_split: int | None = None) -> None:
        self._count, self._min_split = checked("trees", trees, 1), checked("min_split", min_split, 2)

    def prepare(self, inputs: np.ndarray, queries: np.ndarray, rng: np.random.Generator) -> None:
        self._inputs, self._queries, self._rng = inputs, queries, rng

    def _grow(self, labels: np.ndarray) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # a loaded agent does without it

        rows = self._rng.permutation(len(labels))[:_MOST_ROWS_TO_GROW_ON]
        # A little noise splits the nodes whose labels are equal now, since they may not be in later fits.
        targets = (labels[rows] - labels.mean()) / (labels.std() or 1) + self._rng.normal(0, 1e-4, len(rows))
        forest = ExtraTreesRegressor(
            self._count,
            min_samples_split=self._min_split or _suited_min_split(self._inputs[rows], labels[rows], self._rng),
            n_jobs=usable_cores() if len(rows) > _ROWS_FOR_A_THREAD else 1,
            random_state=int(self._rng.integers(2**32)),
        ).fit(self._inputs[rows], targets)
        trees = [estimator.tree_ for estimator in forest.estimators_]
        self._roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        nodes = []
        for root, tree in zip(self._roots, trees, strict=True):
            leaf, itself = tree.children_left < 0, np.arange(tree.node_count)
            children = (root + np.where(leaf, itself, child) for child in (tree.children_left, tree.children_right))
            nodes.append(np.stack([np.where(leaf, 0, tree.feature), *children], 1))
        self._nodes = np.concatenate(nodes).astype(np.uint32)
        exact = np.concatenate([tree.threshold for tree in trees])
        rounded = exact.astype(np.float32)  # and rounded down, so that each float32 goes the same way
        self._thresholds = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
        self._index_roots()

    def _index_roots(self) -> None:
        self._leaf_dtype = np.uint16 if np.diff(self._roots, append=len(self._nodes)).max() <= 2**16 else np.uint32

    def _leaves(self, features: np.ndarray) -> np.ndarray:
        leaves = np.empty((len(self._roots), len(features)), self._leaf_dtype)
        _over_rows(len(features), _descend, features, self._roots, self._nodes, self._thresholds, leaves)
        return leaves

    def _mean_at(self, leaves: np.ndarray) -> np.ndarray:
        sums = np.zeros(leaves.shape[1])
        _over_rows(len(sums), _read, leaves, self._roots, self._values, sums)
        return sums / len(leaves)

    def fit(self, labels: np.ndarray, restructure: bool) -> np.ndarray:
        if restructure:
            self._grow(labels)
            self._input_leaves, self._query_leaves = self._leaves(self._inputs), self._leaves(self._queries)
            counts = _average(self._input_leaves, self._roots, np.ones(len(labels)), np.ones(len(self._nodes)))
            self._shares = 1 / np.maximum(counts, 1)
        self._values = _average(self._input_leaves, self._roots, labels, self._shares)
        return self._mean_at(self._query_leaves)

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._mean_at(self._leaves(features))

    def arrays(self) -> Arrays:
        return {"roots": self._roots, "nodes": self._nodes, "thresholds": self._thresholds, "values": self._values}

    def load(self, arrays: Arrays, features: int) -> None:
        self._roots, self._nodes = arrays["roots"], arrays["nodes"]
        self._thresholds, self._values = arrays["thresholds"], arrays["values"]
        count = len(self._nodes)
        children, itself = self._nodes[:, 1:], np.arange(count)[:, None]
        # The kernels check no index.
        inside = (self._nodes[:, 0] < features).all() and ((itself <= children) & (children < count)).all()
        rooted = ((self._roots >= 0) & (self._roots < count)).all()
        if not (inside and rooted and len(self._thresholds) == len(self._values) == count):
            raise ValueError("its trees are not well formed")
        self._index_roots()
