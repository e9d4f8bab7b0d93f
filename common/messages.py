"""What the roles send each other, and the interfaces through which they do it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

Arrays = dict[str, np.ndarray]

EVERYTHING = -1  # as a count of samples: each stored transition, once


class Reply(Protocol):
    """The answer to a call. `result` is asked for only once it is `done`, so no role ever blocks."""

    def done(self) -> bool: ...

    def result(self) -> Any: ...


class Port(Protocol):
    """Another role, in this process or elsewhere."""

    def call(self, method: str, *args: Any) -> Reply: ...


class Broadcast(Protocol):
    """Carries weights from the learner to the actors. Only the small ticket travels through the shards."""

    def put(self, arrays: Arrays) -> Any: ...

    def fetch(self, ticket: Any) -> Reply:
        """The result is the arrays, or None if they are gone because newer ones have been put."""


class Published(NamedTuple):
    """A version of the acting weights. The version is the number of updates behind them."""

    version: int
    ticket: Any


class Chunk(NamedTuple):
    data: bytes
    length: int
    errors: np.ndarray | None = None  # [length] TD errors, when the actor sets first priorities
    ends_game: bool = False


class Game(NamedTuple):
    """A whole game, with its own unclipped score. `steps` is what its actor had played when it ended."""

    score: float
    length: int
    truncated: bool
    steps: int


@dataclass
class Notice:
    """The learner's word to the actors, which the shards pass on.

    A tick is one step of every environment of one actor, or where rounds are of episodes, one game.
    `ticks` is how many may be played in all, since the start.
    """

    ticks: int = 0
    steps: int = 0
    weights: Published | None = None


@dataclass
class Grant:
    """A shard's reply to an actor: more ticks to play, the run's steps so far, and any newer weights."""

    ticks: int
    steps: int
    weights: Published | None


@dataclass
class Samples:
    """Sampled transitions, still compressed.

    Sample i is step `positions[i]` of the chunk that starts at `data[starts[i]]`. `ids` is int64 [samples, 3]:
    shard, incarnation and serial number. `probabilities` is the chance that each had of being drawn.
    """

    data: np.ndarray
    starts: np.ndarray
    positions: np.ndarray
    ids: np.ndarray
    probabilities: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> "Samples":
        return Samples(self.data, self.starts[rows], self.positions[rows], self.ids[rows], self.probabilities[rows])


class ReplayWriter(Protocol):
    """The replay as an actor sees it."""

    @property
    def busy(self) -> bool: ...

    def send(self, chunks: list[Chunk], ticks_wanted: int, weights_version: int) -> None: ...

    def receive(self) -> Grant | None: ...


class ReplayReader(Protocol):
    """The replay as the learner sees it."""

    @property
    def busy(self) -> bool: ...

    @property
    def stored(self) -> int: ...

    @property
    def games(self) -> int: ...

    def request(self, count: int, notice: Notice) -> None: ...

    def receive(self) -> Samples | None: ...

    def reprioritise(self, ids: np.ndarray, errors: np.ndarray) -> None: ...
