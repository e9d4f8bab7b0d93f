"""Q-functions that look their values up: a table, and tile coding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from qfleet.common.errors import UsageError
from qfleet.common.layers import Rescaled, duel
from qfleet.common.task import ObservationSpace

MAX_CELLS = 10_000_000
_MOST_JOINT_FEATURES = 3  # by default


class _Sum(torch.autograd.Function):
    """The sums of `values` [cells, actions] at `cells` [batch, active].

    If `averaged`, a value's gradient is the mean over the samples that reach it, not their sum over the batch's size.
    A plain gradient step then moves Q by the learning rate times the error, however many samples share a cell.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        values, ctx.cells, ctx.averaged = arguments
        ctx.count = len(values)
        return nn.functional.embedding_bag(ctx.cells, values.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (batch, active), slopes = ctx.cells.shape, gradients[0].t()
        columns = torch.cat([slopes * batch, slopes != 0]) if ctx.averaged else slopes
        spread = columns[:, :, None].expand(-1, -1, active).reshape(len(columns), -1)
        sums = columns.new_zeros(len(columns), ctx.count).scatter_add_(
            1, ctx.cells.view(1, -1).expand_as(spread), spread
        )
        if ctx.averaged:
            sums = sums[: len(slopes)] / sums[len(slopes) :].clamp_(min=1)
        return sums.t(), None, None


class Lookup(nn.Module):
    """Starts from Q = 0."""

    averaged = False

    def __init__(self, cells: int, actions: int, dueling: bool) -> None:
        super().__init__()
        self.dueling = dueling
        self.values = nn.Parameter(torch.zeros(cells, actions + dueling))

    def look_up(self, cells: torch.Tensor) -> torch.Tensor:
        """Divided by the root of the active cells, a step removes the learning rate's share of an error."""
        out = _Sum.apply(self.values, cells, self.averaged) / math.sqrt(cells.shape[1])
        return duel(out[:, :1], out[:, 1:]) if self.dueling else out


class Table(Lookup):
    """A Q-value for each state and action."""

    def __init__(self, observation_space: ObservationSpace, actions: int, dueling: bool = False) -> None:
        if not isinstance(observation_space, Discrete):
            raise UsageError(f"learner.network = 'table' needs discrete observations, not {observation_space}.")
        super().__init__(int(observation_space.n), actions, dueling)
        self.first_state = int(observation_space.start)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.look_up(observations[:, None] - self.first_state)


class Tiles(Lookup):
    """`tilings` shifted grids with `tiles` across each feature: over all features if `joint`, else over each alone."""

    sizes: torch.Tensor
    shifts: torch.Tensor
    strides: torch.Tensor
    starts: torch.Tensor

    def __init__(
        self,
        observation_space: ObservationSpace,
        actions: int,
        dueling: bool = False,
        tilings: int = 32,
        tiles: int | Sequence[int] | None = None,
        joint: bool | None = None,
    ) -> None:
        space = observation_space
        if isinstance(space, Discrete):
            tiles = tiles or int(space.n)
            space = Box(float(space.start), float(space.start + space.n - 1), ())
        features = math.prod(space.shape)
        sizes: list[Any] = (
            list(tiles) if isinstance(tiles, list | tuple) else [10 if tiles is None else tiles] * features
        )
        if len(sizes) != features or not all(type(count) is int and count > 0 for count in (tilings, *sizes)):
            raise UsageError(
                f"learner.network_kwargs: tilings should be a whole number above 0, and tiles one or a list of "
                f"{features}, not {tilings!r} and {tiles!r}."
            )
        self.joint = features <= _MOST_JOINT_FEATURES if joint is None else joint
        edges = [size + 1 for size in sizes]  # a shifted grid needs one more
        grids = [math.prod(edges)] * tilings if self.joint else [edge for edge in edges for _ in range(tilings)]
        if sum(grids) > MAX_CELLS:
            raise UsageError(f"That is {sum(grids):,} tiles; the limit is {MAX_CELLS:,}. Use fewer, or joint = false.")
        super().__init__(sum(grids), actions, dueling)
        self.rescaled = Rescaled(space)
        # Odd multiples keep a joint grid's shifts off the diagonal (Miller and Glanz 1996).
        shifts = np.outer(2 * np.arange(features) + 1 if self.joint else np.ones(features), np.arange(tilings))
        constants = {
            "sizes": torch.tensor(sizes, dtype=torch.float32),
            "shifts": torch.tensor(shifts % tilings / tilings, dtype=torch.float32),
            "strides": torch.tensor(np.cumprod([1, *edges[:-1]]) if self.joint else [1])[:, None],
            "starts": torch.tensor(np.cumsum([0, *grids[:-1]])),
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor, persistent=False)

    def calibrate(self, observations: torch.Tensor) -> None:
        self.rescaled.calibrate(observations)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        places = ((self.rescaled(observations) * self.sizes)[:, :, None] + self.shifts).long()
        return self.look_up(((places * self.strides).sum(1) if self.joint else places.flatten(1)) + self.starts)
