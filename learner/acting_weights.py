"""The weights that actors play with and that a run saves."""

from typing import NamedTuple

import numpy as np
from torch import nn

from qfleet.common.config import LearnerConfig
from qfleet.common.encoding import record
from qfleet.common.messages import Arrays
from qfleet.common.qfunction import to_arrays
from qfleet.learner.readback import Readback


class Diverged(ArithmeticError):
    """The loss or the weights are no longer finite."""


@record
class Snapshot(NamedTuple):
    arrays: Arrays  # never changed
    updates: int


class ActingWeights:
    """A running average of the online network's parameters, with its buffers as they are."""

    def __init__(self, network: nn.Module, config: LearnerConfig) -> None:
        self._network, self._config = network, config
        self._parameters = {name for name, _ in network.named_parameters(remove_duplicate=False)}
        self._reading: tuple[Readback, int] | None = None
        self.latest = Snapshot(to_arrays(network), 0)

    def begin_refresh(self, updates: int) -> None:
        """Start to read the online network. Any earlier refresh must have ended."""
        self._reading = Readback(self._network.state_dict()), updates

    def end_refresh(self, wait: bool) -> bool:
        """Move towards what was read, if it has arrived. Raises Diverged, and keeps `latest`, if it is not finite."""
        if self._reading is None or not (wait or self._reading[0].done()):
            return False
        (reading, updates), self._reading = self._reading, None
        arrays = reading.result()
        if not all(np.isfinite(arrays[name]).all() for name in self._parameters):
            raise Diverged(f"the weights are not finite after update {updates:,}")
        average = np.float32(self._config.value_after("weight_average", updates))
        if average and updates:
            for name in self._parameters:
                arrays[name] += average * (self.latest.arrays[name] - arrays[name])
        self.latest = Snapshot(arrays, updates)
        return True
