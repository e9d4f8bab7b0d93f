"""The weights that actors play with and that a run saves."""

import numpy as np
from torch import nn

from qfleet.common.messages import Arrays
from qfleet.common.qfunction import to_arrays
from qfleet.learner.update import Diverged


class ActingWeights:
    """A running average of the online network's parameters, with its buffers as they are. Arrays are never changed."""

    def __init__(self, network: nn.Module, average: float) -> None:
        self._network, self._average = network, np.float32(average)
        self._parameters = {name for name, _ in network.named_parameters(remove_duplicate=False)}
        self.latest: Arrays = to_arrays(network)
        self.version = 0

    def refresh(self, version: int) -> None:
        """Move towards the online network. Raises Diverged, and keeps `latest`, if that is not finite."""
        arrays = to_arrays(self._network)
        if not all(np.isfinite(arrays[name]).all() for name in self._parameters):
            raise Diverged(f"the weights are not finite after update {version:,}")
        if self._average and version:
            for name in self._parameters:
                arrays[name] += self._average * (self.latest[name] - arrays[name])
        self.latest, self.version = arrays, version
