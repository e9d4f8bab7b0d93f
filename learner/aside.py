"""Trains a large dense layer's weight on another core, while the update goes on through the convolutions."""

from concurrent.futures import Future
from typing import Any

import torch
from torch import nn

from qfleet.common.config import LearnerConfig
from qfleet.common.layers import Dense, cast_into
from qfleet.learner.optimisers import Optimiser
from qfleet.learner.prefetch import helper_threads

SMALLEST_WEIGHT = 1_000_000  # below this the hand-over costs as much as it saves


class TrainedAside:
    """Takes over `layer`, on a CPU. Its weight's gradient and optimiser step begin as soon as the backward pass has
    left the layer, and must end only before the layer is next called or read. The results are the same as ever."""

    def __init__(self, layer: Dense, config: LearnerConfig, bf16: bool) -> None:
        self._layer, self._bf16 = layer, bf16
        self._optimiser = Optimiser(config, [layer.weight])
        self._working = layer.weight.detach().bfloat16() if bf16 else layer.weight.detach()
        self._product = torch.empty_like(self._working)
        self._gradient = torch.empty_like(layer.weight) if bf16 else self._product
        self._helper = helper_threads(1)
        self._pending: tuple[Future[None], torch.Tensor, torch.Tensor] | None = None
        layer.forward = self._forward  # type: ignore[method-assign]
        layer.register_state_dict_pre_hook(lambda *_: self._settle())

    def state(self) -> list[torch.Tensor]:
        self._settle()
        return [self._working, *self._optimiser.state()]

    def _forward(self, input: torch.Tensor) -> torch.Tensor:
        self._settle()
        output = nn.functional.linear(input, self._working, self._layer.bias)
        if output.grad_fn:
            inputs = input.detach()

            def begin(_: Any, gradients: tuple[torch.Tensor]) -> None:
                self._pending = self._helper.submit(self._train, inputs, gradients[0]), inputs, gradients[0]

            output.grad_fn.register_hook(begin)
        return output

    def _train(self, inputs: torch.Tensor, output_gradients: torch.Tensor) -> None:
        torch.mm(output_gradients.t(), inputs, out=self._product)
        if self._bf16:
            cast_into(self._product, self._gradient)
        self._layer.weight.grad = self._gradient
        self._optimiser.step()
        if self._bf16:
            cast_into(self._layer.weight, self._working)

    def _settle(self) -> None:
        if self._pending:
            (future, *work), self._pending = self._pending, None
            self._train(*work) if future.cancel() else future.result()
