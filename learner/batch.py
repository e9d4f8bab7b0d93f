"""A batch of transitions, as a loss function gets it."""

from typing import NamedTuple

import torch

from qfleet.common.task import Task


class Batch(NamedTuple):
    """The Bellman target of row i is `returns[i] + discounts[i] * max Q(next_observations[i])`."""

    observations: torch.Tensor  # [batch, *shape]: uint8, float32, or int64 for discrete ones
    actions: torch.Tensor  # int64 [batch], numbered from 0
    returns: torch.Tensor  # float32 [batch]: up to n rewards, clipped if so set, discounted and summed
    discounts: torch.Tensor  # float32 [batch]: gamma to the number of those rewards, or 0 after a true end
    next_observations: torch.Tensor  # [batch, *shape]: what followed those rewards
    weights: torch.Tensor  # float32 [batch]: importance weights, which the learner applies to the losses

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


def empty_batch(task: Task, size: int, pinned: bool = False) -> Batch:
    frames = ((size, *task.shape), getattr(torch, task.dtype.name))
    floats = ((size,), torch.float32)
    layout = (frames, ((size,), torch.int64), floats, floats, frames, floats)
    return Batch(*(torch.zeros(shape, dtype=dtype, pin_memory=pinned) for shape, dtype in layout))
