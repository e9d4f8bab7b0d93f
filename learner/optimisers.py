"""Adam, the RMSProp of the Nature paper and plain gradient descent, over torch's fused kernels.

They keep all their state in tensors on the weights' device, so a step can be part of a CUDA graph. They do without
`torch.optim`, which takes seconds to import and longer than a small network's kernels to call.
"""

import numpy as np
import torch

from qfleet.common.config import LearnerConfig
from qfleet.common.kernels.dense import Adam

_RMSPROP_DECAY = 0.95
_BETAS = 0.9, 0.999


class Optimiser:
    """Running means of each gradient and its square. Weight decay is decoupled from the gradient."""

    def __init__(self, config: LearnerConfig, weights: list[torch.Tensor]) -> None:
        self._config, self._weights = config, weights
        self._means = [torch.zeros_like(weight) for weight in weights]
        self._squares = [torch.zeros_like(weight) for weight in weights]
        self._steps = torch.zeros((), device=weights[0].device)

    def state(self) -> list[torch.Tensor]:
        return [*self._means, *self._squares, self._steps]

    def state_by_weight(self) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
        rows = zip(self._weights, self._means, self._squares, strict=True)
        return {weight: {"mean": mean, "square": square, "steps": self._steps} for weight, mean, square in rows}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients, and clear them. A weight without one is left alone."""
        rows = zip(self._weights, self._means, self._squares, strict=True)
        weights, means, squares = map(list, zip(*(row for row in rows if row[0].grad is not None), strict=True))
        gradients = [weight.grad.to_dense() for weight in weights]
        if self._config.max_grad_norm:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (self._config.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        self._steps += 1
        getattr(self, f"_{self._config.optimiser}")(learning_rate, weights, gradients, means, squares)
        for weight in weights:
            weight.grad = None

    def step_for_kernel(self, learning_rate: float) -> Adam:
        """Count a step of Adam on the one weight, and describe it for the kernel that will take it."""
        self._steps += 1
        config, (unbiased_mean, unbiased_square) = self._config, (1 - beta ** float(self._steps) for beta in _BETAS)
        keep, rate = 1 - learning_rate * config.weight_decay, learning_rate / unbiased_mean
        numbers = np.array([keep, rate, 1 / unbiased_square, config.optimiser_epsilon, *_BETAS], np.float32)
        return Adam(self._weights[0].detach().numpy(), self._means[0].numpy(), self._squares[0].numpy(), *numbers)

    def _adam(self, learning_rate: float, *tensors: list[torch.Tensor]) -> None:
        weights, gradients, means, squares = tensors
        torch._fused_adamw_(
            weights,
            gradients,
            means,
            squares,
            [],
            [self._steps] * len(weights),
            lr=learning_rate,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            weight_decay=self._config.weight_decay,
            eps=self._config.optimiser_epsilon,
            amsgrad=False,
            maximize=False,
        )

    def _rmsprop(self, learning_rate: float, *tensors: list[torch.Tensor]) -> None:
        """Centred: it divides by sqrt(variance + epsilon). `torch.optim.RMSprop` adds epsilon outside the root."""
        weights, gradients, means, squares = tensors
        torch._foreach_lerp_(means, gradients, 1 - _RMSPROP_DECAY)
        torch._foreach_mul_(squares, _RMSPROP_DECAY)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - _RMSPROP_DECAY)
        spreads = torch._foreach_addcmul(squares, means, means, -1)
        torch._foreach_clamp_min_(spreads, 0)  # rounding can take a steady gradient's variance below zero
        torch._foreach_add_(spreads, self._config.optimiser_epsilon)
        torch._foreach_sqrt_(spreads)
        torch._foreach_div_(gradients, spreads)
        self._sgd(learning_rate, weights, gradients)

    def _sgd(self, learning_rate: float, *tensors: list[torch.Tensor]) -> None:
        weights, gradients, *_ = tensors
        if self._config.weight_decay:
            torch._foreach_mul_(weights, 1 - learning_rate * self._config.weight_decay)
        torch._foreach_add_(weights, gradients, alpha=-learning_rate)
