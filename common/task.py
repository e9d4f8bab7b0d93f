"""What the roles need to know of an environment without making one."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

ObservationSpace = Box | Discrete


def is_image(space: ObservationSpace) -> bool:
    """Images have three or four axes, or are two-dimensional arrays of bytes."""
    return len(space.shape or ()) >= (2 if space.dtype == np.uint8 else 3)


def folded(name: object) -> str:
    """A column's name, as it is compared with others."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


@dataclass(frozen=True)
class Task:
    """Observations as the Q-function sees them, and the actions that it chooses from.

    With `stack` above 1, an observation's first axis holds that many frames, oldest first.
    Roles number actions from 0; the environment's own value is `first_action` more. A task that comes from a table
    has `action_values` in place of that, and names its `features`.
    """

    observations: ObservationSpace
    actions: int
    first_action: int = 0
    stack: int = 1
    frames_per_step: int = 1
    images: bool = False
    action_values: tuple[Any, ...] = ()
    features: tuple[str, ...] = ()

    @property
    def own_actions(self) -> np.ndarray:
        """What each action is called outside qfleet."""
        return np.array(self.action_values) if self.action_values else self.first_action + np.arange(self.actions)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.observations.shape or ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.observations.dtype)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize // self.stack
