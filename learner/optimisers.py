"""Adam, and the RMSProp of the Nature paper."""

from collections.abc import Iterable
from typing import Any

import torch

from qfleet.common.config import LearnerConfig

_DECAY = 0.95


class CentredRmsprop(torch.optim.Optimizer):
    """Divides the gradient by sqrt(variance + eps). `torch.optim.RMSprop` adds eps outside the root."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float, eps: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight].update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            gradients = [weight.grad for weight in weights]
            means, squares = ([self.state[weight][key] for weight in weights] for key in ("mean", "square"))
            torch._foreach_lerp_(means, gradients, 1 - _DECAY)
            torch._foreach_mul_(squares, _DECAY)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - _DECAY)
            spreads = torch._foreach_addcmul(squares, means, means, -1)
            torch._foreach_clamp_min_(spreads, 0)  # rounding can take a steady gradient's variance below zero
            torch._foreach_add_(spreads, group["eps"])
            torch._foreach_sqrt_(spreads)
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_addcdiv_(weights, gradients, spreads, -group["lr"])


def make_optimiser(config: LearnerConfig, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    """Weight decay is decoupled from the gradient in both."""
    rate, eps, decay = config.learning_rate, config.optimiser_epsilon, config.weight_decay
    if config.optimiser == "rmsprop":
        return CentredRmsprop(parameters, rate, eps, decay)
    return torch.optim.AdamW(parameters, rate, eps=eps, weight_decay=decay, fused=True)
