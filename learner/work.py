"""The count of a learner's work."""

import math
from dataclasses import dataclass

import numpy as np

from qfleet.common.messages import ReplayReader
from qfleet.learner.acting_weights import Diverged


@dataclass
class Work:
    """The sums are of each update's mean, and are None where there is no such figure."""

    updates: int = 0
    samples: int = 0
    loss_sum: float | None = None
    q_sum: float | None = None

    def add(self, figures: np.ndarray) -> None:
        """Count an update, given [1 to 3, batch]: its losses, and any TD errors and Q-values."""
        sums = figures.sum(1, dtype=np.float64).tolist()
        if not math.isfinite(sum(sums)):
            raise Diverged(f"the loss is not finite at update {self.updates + 1:,}")
        size = figures.shape[1]
        self.updates += 1
        self.samples += size
        self.loss_sum = (self.loss_sum or 0.0) + sums[0] / size
        if len(sums) == 3:
            self.q_sum = (self.q_sum or 0.0) + sums[2] / size


def standing(replay: ReplayReader, all_learnt: bool) -> dict[str, int | None]:
    """The epoch's number if the learner has nothing more to do in the run, and likewise if it has lost a shard."""
    epoch = replay.epoch
    settled = epoch.closing and replay.stored >= epoch.played.steps and all_learnt
    return {"settled": epoch.number if settled else None, "cut_off": epoch.number if replay.cut_off else None}
