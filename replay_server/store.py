"""Keeps chunks as they came, and evicts the oldest transitions."""

import sys

import numpy as np

from qfleet.common.messages import Chunk


class ChunkStore:
    """A ring of transitions, each a reference to its chunk and its position there.

    The transition with serial number i lives in slot i % capacity. A chunk is freed when its last one is overwritten.
    """

    INDEX_BYTES = 8 + 2 + 4  # a transition

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.inserted = 0
        self._chunks = np.empty(capacity, object)
        self._positions = np.zeros(capacity, np.uint16)
        self._charges = np.zeros(capacity, np.uint32)  # a chunk's memory is charged to its last transition
        self._chunk_bytes = 0

    def __len__(self) -> int:
        return min(self.inserted, self.capacity)

    @property
    def nbytes(self) -> int:
        return self._chunk_bytes + self.INDEX_BYTES * len(self)

    def add(self, chunks: list[Chunk]) -> np.ndarray:
        """Store the chunks. Returns the slots of their newest transitions, at most `capacity` of them."""
        lengths = np.array([chunk.length for chunk in chunks])
        ends = np.cumsum(lengths)
        total = int(ends[-1])
        charges = np.zeros(total, np.uint32)
        charges[ends - 1] = [sys.getsizeof(chunk.data) for chunk in chunks]
        kept = slice(max(0, total - self.capacity), total)
        slots = (self.inserted + np.arange(total)[kept]) % self.capacity
        self._chunk_bytes += int(charges[kept].sum()) - int(self._charges[slots].sum())
        self._charges[slots] = charges[kept]
        self._chunks[slots] = np.array([chunk.data for chunk in chunks], object).repeat(lengths)[kept]
        self._positions[slots] = (np.arange(total) - (ends - lengths).repeat(lengths))[kept]
        self.inserted += total
        return slots

    def gather(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slots' chunks as one uint8 buffer, where each starts, and each transition's position in its chunk."""
        chunks = self._chunks[slots].tolist()
        sizes = np.fromiter(map(len, chunks), np.int64, len(chunks))
        return np.frombuffer(b"".join(chunks), np.uint8), np.cumsum(sizes) - sizes, self._positions[slots]

    def slots_from(self, serial: int = 0) -> np.ndarray:
        """Of the transitions held from `serial` on, oldest first."""
        return np.arange(max(serial, self.inserted - len(self)), self.inserted) % self.capacity

    def _begins(self, slots: np.ndarray) -> np.ndarray:
        """Where each chunk begins among slots in order. The oldest may have lost its first transitions."""
        begins = self._positions[slots] == 0
        begins[:1] = True
        return begins

    def gather_all(self) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Every slot, oldest first, and what `gather` gives for them, but with each chunk only once."""
        slots = self.slots_from()
        begins = self._begins(slots)
        data, starts, _ = self.gather(slots[begins])
        return slots, (data, starts[np.cumsum(begins) - 1], self._positions[slots])

    def chunks_from(self, serial: int) -> tuple[list[bytes], np.ndarray]:
        """The chunks with a transition from `serial` on, and the serial numbers of their edges."""
        slots = self.slots_from(serial)
        slots = slots[self._begins(slots)]
        return self._chunks[slots].tolist(), np.append(self.serials(slots) - self._positions[slots], self.inserted)

    def renumber(self, inserted: int) -> None:
        """Become a store that came to hold the same after `inserted` transitions."""
        for array in (self._chunks, self._positions, self._charges):
            array[:] = np.roll(array, inserted - self.inserted)
        self.inserted = inserted

    def serials(self, slots: np.ndarray) -> np.ndarray:
        newest = self.inserted - 1
        return newest - (newest - slots) % self.capacity

    def holds(self, serials: np.ndarray) -> np.ndarray:
        return (serials >= self.inserted - len(self)) & (serials < self.inserted)
