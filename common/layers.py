"""The networks' layers. The convolution and the dense layer are torch's, made quicker to train."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from qfleet.common.kernels import dense, product
from qfleet.common.kernels.floats import bits_of, cast_into

_WIDEST_BOUNDS = 1e30  # wider ones stand for none


def _fold(tensor: torch.Tensor, columns: int) -> torch.Tensor:
    """Each `columns` neighbouring pixels as one pixel with that many times the channels. Channels-last, a view."""
    count, channels, height, width = tensor.shape
    return tensor.permute(0, 2, 3, 1).reshape(count, height, width // columns, channels * columns).permute(0, 3, 1, 2)


class Convolution(nn.Conv2d):
    """In training the horizontal stride is folded into the channels, for which the backward kernels are faster."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        stride = self.stride[1]
        if not self.training or stride == 1 or input.shape[3] % stride or self.kernel_size[1] % stride:
            return super().forward(input)
        return nn.functional.conv2d(_fold(input, stride), _fold(self.weight, stride), self.bias, (self.stride[0], 1))


class _ToBf16(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        return cast_into(weight, torch.empty(weight.shape, dtype=torch.bfloat16))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return cast_into(gradients[0], torch.empty(gradients[0].shape))


def dense_by_kernel(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Outside autograd. `input` and `weight` have one dtype."""
    out = input.new_empty(len(input), len(weight))
    dense.forward(bits_of(input), bits_of(weight), bias.detach().numpy(), bits_of(out))
    return out


class Dense(nn.Linear):
    fused = False

    def fuse(self) -> None:
        self.fused = not (self.in_features % product.LANES or self.out_features % product.LANES)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if (
            self.fused
            and not torch.is_grad_enabled()
            and input.dtype == self.weight.dtype
            and torch.get_num_threads() == 1
        ):
            return dense_by_kernel(input, self.weight, self.bias)
        cast = self.weight.is_cpu and self.weight.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
        return nn.functional.linear(input, _ToBf16.apply(self.weight) if cast else self.weight, self.bias)


def store_in_bf16(network: nn.Module) -> None:
    """For a copy that runs in bf16 and is never trained: cast its dense weights at loading, not at every call."""
    for layer in network.modules():
        if isinstance(layer, Dense):
            layer.weight.data = layer.weight.data.bfloat16()


def duel(value: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    return value + advantages - advantages.mean(1, keepdim=True)


def scale_by_bounds(space: Box) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each feature: a centre and a scale that take its bounds to -1 and 1, and whether it has such bounds."""
    low, high = (torch.from_numpy(bound.astype(np.float64)).flatten() for bound in (space.low, space.high))
    bounded = (high > low) & (high - low < _WIDEST_BOUNDS)
    dtype = torch.float64 if space.dtype == np.float64 else torch.float32  # a table's features may lie far from 0
    return ((low + high) / 2).where(bounded, 0).to(dtype), (2 / (high - low)).where(bounded, 1).to(dtype), bounded


def scale_by_range(observations: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor, which: Any = True) -> None:
    """Do the same from the range of `observations`, in place, for those of the features `which` that vary."""
    low, high = observations.reshape(len(observations), -1).to(centre.dtype).aminmax(dim=0)
    varies = (
        (high - low > 8 * torch.finfo(centre.dtype).eps * high.abs().maximum(low.abs())) & (high - low > 1e-30) & which
    )
    centre.copy_(((low + high) / 2).where(varies, centre))
    scale.copy_((2 / (high - low)).where(varies, scale))


def rescale(observations: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return ((observations.reshape(-1, len(centre)).to(centre.dtype) - centre) * scale).float()


class Rescaled(nn.Module):
    """Features from 0 to 1: between their bounds, or where they have none, squashed around their calibrated range."""

    centre: torch.Tensor
    scale: torch.Tensor
    bounded: torch.Tensor

    def __init__(self, space: Box) -> None:
        super().__init__()
        for name, tensor in zip(("centre", "scale", "bounded"), scale_by_bounds(space), strict=True):
            self.register_buffer(name, tensor, persistent=name != "bounded")
        self._all_bounded = bool(self.bounded.all())

    def calibrate(self, observations: torch.Tensor) -> None:
        scale_by_range(observations, self.centre, self.scale, ~self.bounded)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        features = rescale(observations, self.centre, self.scale)
        if not self._all_bounded:
            features = features.where(self.bounded, features.tanh())
        return features.clamp_(-1, 1).add_(1).mul_(0.5)
