"""The first layer of the image networks: any image layout to centred, scaled, channels-last floats."""

import math

import numba
import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from qfleet.common.kernels.floats import bits_of, to_bits, working_dtype


@numba.njit(cache=True, nogil=True, fastmath=True)
def _interleave(frames: np.ndarray, mean: np.ndarray, scale: np.float32, out: np.ndarray) -> None:
    """uint8 [batch, 4, pixels] to the bits of floats [batch, pixels * 4]: uint32 for fp32, uint16 for bf16."""
    for k in range(len(frames)):
        stack, row = frames[k], out[k]
        for p in range(len(mean)):
            for c in range(4):
                row[4 * p + c] = to_bits((np.float32(stack[c, p]) - mean[p]) * scale, out.itemsize)


class Pixels(nn.Module):
    """[batch, *shape] to (image - mean) * scale as [batch, channels, height, width]. Stacked frames are channels."""

    mean: torch.Tensor

    def __init__(self, space: Box, scale: float) -> None:
        super().__init__()
        shape = space.shape
        self.colour_last = len(shape) > 2 and shape[-1] <= shape[-3]  # the shorter end holds the channels
        self.height, self.width = shape[-3:-1] if self.colour_last else shape[-2:]
        self.channels = math.prod(shape) // (self.height * self.width)
        self.scale = scale
        self.stack_of_bytes = self.channels == 4 and not self.colour_last and space.dtype == np.uint8
        self.register_buffer("mean", torch.zeros(self.height, self.width))

    def centre_on(self, images: torch.Tensor) -> None:
        """Subtract the mean frame of `images` from now on. For bytes it is rounded, so that bf16 loses nothing."""
        mean = self._channels_first(images).float().mean((0, 1))
        self.mean.copy_(mean.round() if images.dtype == torch.uint8 and mean.max() > 1 else mean)

    def _channels_first(self, images: torch.Tensor) -> torch.Tensor:
        moved = images.movedim(-1, -3) if self.colour_last else images
        return moved.reshape(-1, self.channels, self.height, self.width)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not (self.stack_of_bytes and images.is_cpu and images.dtype == torch.uint8):
            return (self._channels_first(images).contiguous(memory_format=torch.channels_last) - self.mean) * self.scale
        # On a CPU, torch takes longer over this conversion than over the whole rest of an update.
        out = torch.empty(len(images), self.height, self.width, 4, dtype=working_dtype())
        pixels = self.height * self.width
        _interleave(
            images.contiguous().numpy().reshape(-1, 4, pixels),
            self.mean.numpy().reshape(-1),
            np.float32(self.scale),
            bits_of(out).reshape(-1, 4 * pixels),
        )
        return out.permute(0, 3, 1, 2)
