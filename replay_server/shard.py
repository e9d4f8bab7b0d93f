"""One shard of the replay. It never decompresses, and never makes a caller wait."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from qfleet.common import seeds
from qfleet.common.config import ReplayConfig
from qfleet.common.messages import EVERYTHING, Chunk, Grant, Notice, Samples
from qfleet.replay_server import priorities
from qfleet.replay_server.store import ChunkStore


class ShardStatus(NamedTuple):
    inserted: int = 0
    mass: float = 0.0
    largest_priority: float = 1.0
    games: int = 0


def _share(total: int, index: int, shards: int, lot: int = 1) -> int:
    """What shard `index` gets when `total` is dealt round the shards, `lot` at a time."""
    rounds, rest = divmod(total, lot * shards)
    return rounds * lot + min(lot, max(0, rest - index * lot))


class Shard:
    """Stores and samples its part of the replay, and hands its part of the learner's credit on to the actors."""

    def __init__(self, config: ReplayConfig, index: int, seed: int, grant_ticks: int) -> None:
        self._config, self._index, self._shards, self._grant_ticks = config, index, config.shards or 1, grant_ticks
        self._incarnation = secrets.randbits(63)
        self._rng = seeds.stream(seed, "shard", index)
        self._store = ChunkStore(_share(config.capacity, index, self._shards))
        self._tree = priorities.SumTree(self._store.capacity) if config.priority_exponent else None
        self._largest_priority = 1.0
        self._notice = Notice()
        self._granted_ticks = self._dropped_updates = self._games = 0

    def insert(self, chunks: list[Chunk], ticks_wanted: int, weights_version: int) -> Grant:
        """An actor's call."""
        if chunks:
            slots = self._store.add(chunks)
            self._games += sum(chunk.ends_game for chunk in chunks)
            if self._tree:
                self._tree.set(slots, np.concatenate([self._first_priorities(c) for c in chunks])[-len(slots) :])
        allowed = _share(self._notice.ticks, self._index, self._shards, self._grant_ticks)
        ticks = min(ticks_wanted, allowed - self._granted_ticks)
        self._granted_ticks += ticks
        weights = self._notice.weights
        return Grant(ticks, self._notice.steps, weights if weights and weights.version > weights_version else None)

    def _first_priorities(self, chunk: Chunk) -> np.ndarray:
        if chunk.errors is None:
            return np.full(chunk.length, self._largest_priority)
        return priorities.from_errors(chunk.errors, self._config.priority_exponent)

    def serve(
        self, count: int, ids: np.ndarray, errors: np.ndarray, largest_priority: float, notice: Notice
    ) -> tuple[Samples | None, ShardStatus]:
        """The learner's call: take new TD errors for `ids` and a notice, then draw `count` samples."""
        self._notice = Notice(notice.ticks, notice.steps, notice.weights or self._notice.weights)
        self._largest_priority = max(self._largest_priority, largest_priority)
        if self._tree and len(ids):
            live = (ids[:, 1] == self._incarnation) & self._store.holds(ids[:, 2])
            values = priorities.from_errors(errors[live], self._config.priority_exponent)
            self._tree.set(ids[live, 2] % self._store.capacity, values)
            self._largest_priority = float(values.max(initial=self._largest_priority))
            self._dropped_updates += int((~live).sum())
        mass = self._tree.total if self._tree else len(self._store)
        status = ShardStatus(self._store.inserted, mass, self._largest_priority, self._games)
        return self._sample(count) if count and mass else None, status

    def _sample(self, count: int) -> Samples:
        if count == EVERYTHING:
            slots, gathered = self._store.gather_all()
        else:
            if self._tree:
                slots = self._tree.find((np.arange(count) + self._rng.random(count)) * (self._tree.total / count))
            else:
                slots = self._rng.integers(len(self._store), size=count)
            gathered = self._store.gather(slots)
        chances = self._tree[slots] / self._tree.total if self._tree else np.full(len(slots), 1 / len(self._store))
        ids = np.empty((len(slots), 3), np.int64)
        ids[:, 0], ids[:, 1], ids[:, 2] = self._index, self._incarnation, self._store.serials(slots)
        return Samples(*gathered, ids, chances)

    def report(self) -> dict[str, Any]:
        size = len(self._store)
        return {
            "size": size,
            "bytes": self._store.nbytes + (self._tree.SLOT_BYTES * size if self._tree else 0),
            "dropped_updates": self._dropped_updates,
        }
