"""The clients that make many shards one buffer. Each has at most one round of calls under way."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qfleet.common.messages import EVERYTHING, Chunk, Grant, Notice, Port, Published, Reply, Samples
from qfleet.replay_server.shard import ShardStatus


class Writer:
    """An actor's client. It fills the shards evenly, so that together they evict the oldest steps."""

    def __init__(self, shards: Sequence[Port], first_shard: int = 0) -> None:
        self._shards = [shards[(first_shard + k) % len(shards)] for k in range(len(shards))]
        self._steps_sent = [0] * len(shards)
        self._polls = 0
        self._reply: Reply | None = None

    @property
    def busy(self) -> bool:
        return self._reply is not None

    def send(self, chunks: list[Chunk], ticks_wanted: int, weights_version: int) -> None:
        if chunks:
            shard = self._steps_sent.index(min(self._steps_sent))
            self._steps_sent[shard] += sum(chunk.length for chunk in chunks)
        else:  # only after credit, which any shard may hold
            shard = self._polls % len(self._shards)
            self._polls += 1
        self._reply = self._shards[shard].call("insert", chunks, ticks_wanted, weights_version)

    def receive(self) -> Grant | None:
        if self._reply is None or not self._reply.done():
            return None
        reply, self._reply = self._reply, None
        return reply.result()


class Reader:
    """The learner's client. It splits a request among the shards at random, by their last reported priority mass."""

    def __init__(self, shards: Sequence[Port], rng: np.random.Generator) -> None:
        self._shards, self._rng = shards, rng
        self._statuses = [ShardStatus()] * len(shards)
        self._shares = np.zeros(len(shards))
        self._replies: list[Reply] = []
        self._shuffled = True
        self._ids = [np.empty((0, 3), np.int64)]
        self._errors = [np.empty(0, np.float32)]
        self._weights_sent: Published | None = None

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    @property
    def stored(self) -> int:
        """Steps inserted since the start, evicted or not, as last reported."""
        return sum(status.inserted for status in self._statuses)

    @property
    def games(self) -> int:
        """Likewise, the games whose last steps were inserted."""
        return sum(status.games for status in self._statuses)

    def reprioritise(self, ids: np.ndarray, errors: np.ndarray) -> None:
        """Queue new TD errors, which go with the next request."""
        self._ids.append(ids)
        self._errors.append(errors)

    def request(self, count: int, notice: Notice) -> None:
        """Ask for `count` samples. With 0 it only delivers the notice and the errors, and learns what is stored."""
        masses = np.array([status.mass for status in self._statuses], np.float64)
        self._shares = masses / masses.sum() if count else np.zeros_like(masses)
        holding = np.flatnonzero(self._shares)  # an empty shard is never asked, not even through rounding
        counts, self._shuffled = np.full(len(masses), min(count, 0)), count != EVERYTHING
        if count > 0:
            counts[holding] = self._rng.multinomial(count, self._shares[holding])
        ids, errors = np.concatenate(self._ids), np.concatenate(self._errors)
        del self._ids[1:], self._errors[1:]
        if notice.weights is self._weights_sent:
            notice = dataclasses.replace(notice, weights=None)
        self._weights_sent = notice.weights or self._weights_sent
        largest = max(status.largest_priority for status in self._statuses)
        for index, shard in enumerate(self._shards):
            own = ids[:, 0] == index
            self._replies.append(shard.call("serve", int(counts[index]), ids[own], errors[own], largest, notice))

    def receive(self) -> Samples | None:
        """The samples, shuffled and copied, once every shard has answered; each with its chance over all shards."""
        if not self._replies or not all(reply.done() for reply in self._replies):
            return None
        answers, self._replies = [reply.result() for reply in self._replies], []
        self._statuses = [status for _, status in answers]
        parts = [(samples, share) for (samples, _), share in zip(answers, self._shares, strict=True) if samples]
        if not parts:
            return None
        offsets = np.cumsum([0] + [len(part.data) for part, _ in parts])
        merged = Samples(
            np.concatenate([part.data for part, _ in parts]),
            np.concatenate([part.starts + offset for (part, _), offset in zip(parts, offsets, strict=False)]),
            np.concatenate([part.positions for part, _ in parts]),
            np.concatenate([part.ids for part, _ in parts]),
            np.concatenate([part.probabilities * share for part, share in parts]),
        )
        return merged[self._rng.permutation(len(merged))] if self._shuffled else merged
