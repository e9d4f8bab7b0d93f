"""A batch of transitions, as a loss function gets it."""

from typing import Any, NamedTuple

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


def empty_batch(task: Task, size: int, next_frames: int | None = None, **placement: Any) -> Batch:
    """Zeros, placed by `device` or `pin_memory`. With `next_frames`, a next observation has only that many frames."""
    dtype, floats = getattr(torch, task.dtype.name), ((size,), torch.float32)
    next_shape = (next_frames, *task.shape[1:]) if next_frames and task.stack > 1 else task.shape
    layout = (
        ((size, *task.shape), dtype),
        ((size,), torch.int64),
        floats,
        floats,
        ((size, *next_shape), dtype),
        floats,
    )
    return Batch(*(torch.zeros(shape, dtype=dtype, **placement) for shape, dtype in layout))
