"""Copies tensors to the host without waiting for their device."""

from collections.abc import Mapping

import torch

from qfleet.common.messages import Arrays


class Readback:
    """The tensors' values as of the work queued so far. Later work does not change them."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._copies = {}
        for name, tensor in tensors.items():
            self._copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies[name].copy_(tensor.detach(), non_blocking=True)
        self._event = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self._event = torch.cuda.Event()
            self._event.record()

    def done(self) -> bool:
        return self._event is None or self._event.query()

    def result(self) -> Arrays:
        """Waits if the copy is not `done`."""
        if self._event:
            self._event.synchronize()
        return {name: copy.numpy() for name, copy in self._copies.items()}
