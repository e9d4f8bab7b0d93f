"""Torch's convolution and dense layers, with the same weights and results, made quicker to train."""

from typing import Any

import numba
import numpy as np
import torch
from torch import nn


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


@numba.njit(cache=True, nogil=True)
def _narrow(source: np.ndarray, out: np.ndarray) -> None:
    """The bits of fp32 to those of bf16, rounding ties to even."""
    for k in range(len(source)):
        bits = source[k]
        out[k] = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)


@numba.njit(cache=True, nogil=True)
def _widen(source: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(source)):
        out[k] = np.uint32(source[k]) << np.uint32(16)


def bits_of(tensor: torch.Tensor) -> np.ndarray:
    """A flat view of a contiguous fp32 or bf16 CPU tensor, as unsigned integers."""
    return tensor.detach().view(torch.uint32 if tensor.dtype == torch.float32 else torch.uint16).numpy().reshape(-1)


def cast_into(source: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Between fp32 and bf16 on a CPU, where torch's own cast of a large weight costs more than multiplying by it."""
    (_narrow if out.dtype == torch.bfloat16 else _widen)(bits_of(source.contiguous()), bits_of(out))
    return out


class _ToBf16(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        return cast_into(weight, torch.empty(weight.shape, dtype=torch.bfloat16))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return cast_into(gradients[0], torch.empty(gradients[0].shape))


class Dense(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        cast = self.weight.is_cpu and self.weight.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
        return nn.functional.linear(input, _ToBf16.apply(self.weight) if cast else self.weight, self.bias)


def store_in_bf16(network: nn.Module) -> None:
    """For a copy that runs in bf16 and is never trained: cast these layers when they are loaded, not at every call."""
    for layer in network.modules():
        if isinstance(layer, Convolution | Dense):
            layer.bfloat16()
