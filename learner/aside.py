"""Trains a dense layer's weight on another core, while the update goes on through the convolutions."""

from collections.abc import Callable
from typing import Any

import torch

from qfleet.common.config import LearnerConfig
from qfleet.common.kernels import dense
from qfleet.common.kernels.floats import bits_of
from qfleet.common.layers import Dense, dense_by_kernel
from qfleet.learner.optimisers import Optimiser
from qfleet.learner.prefetch import Errand, helper_threads


class TrainedAside:
    """Takes over `layer`, on a CPU. Its weight's gradient and optimiser step begin as soon as the backward pass has
    left the layer, and must end only before the layer is next called or read."""

    def __init__(self, layer: Dense, config: LearnerConfig, bf16: bool, learning_rate: Callable[[], float]) -> None:
        self.optimiser, self._learning_rate = Optimiser(config, [layer.weight]), learning_rate
        self._working = layer.weight.detach().bfloat16() if bf16 else layer.weight.detach()
        self._helper = helper_threads(1)
        self._step: Errand | None = None
        layer.forward = lambda input: _Pass.apply(self, input, layer.bias)  # type: ignore[method-assign]
        layer.register_state_dict_pre_hook(lambda *_: self._settle())
        layer.register_load_state_dict_post_hook(lambda *_: self._take(layer.weight))

    def _take(self, weight: torch.Tensor) -> None:
        self._working.copy_(weight.detach())

    def state(self) -> list[torch.Tensor]:
        self._settle()
        return [self._working, *self.optimiser.state()]

    def forward(self, input: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        self._settle()
        return dense_by_kernel(input, self._working, bias)

    def backward(self, input: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
        """The gradient at the input, given that at the output."""
        out, at_output, working = torch.empty_like(input), bits_of(slopes.contiguous()), bits_of(self._working)
        dense.to_inputs(at_output, working, bits_of(out))
        adam = self.optimiser.step_for_kernel(self._learning_rate())
        self._step = Errand(self._helper, dense.train, bits_of(input), at_output, adam, working)
        return out

    def _settle(self) -> None:
        if self._step:
            self._step.finish()


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        ctx.layer, ctx.input, bias = arguments
        return ctx.layer.forward(ctx.input, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        at_bias = gradients[0].sum(0, dtype=torch.float32)
        return None, ctx.layer.backward(ctx.input, gradients[0]), at_bias
