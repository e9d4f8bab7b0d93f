"""The DQN update: one gradient step, and the target network."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from qfleet.common.config import LearnerConfig
from qfleet.common.errors import UsageError
from qfleet.common.qfunction import uses_bf16
from qfleet.learner.batch import Batch
from qfleet.learner.losses import make_loss
from qfleet.learner.optimisers import make_optimiser


class Diverged(ArithmeticError):
    """The loss or the weights are no longer finite."""


class UpdateResult(NamedTuple):
    loss: float
    errors: np.ndarray  # [batch] TD errors, or the losses where a user's function gives none
    q: float | None  # the mean Q of the actions taken


def choose_device(name: str) -> torch.device:
    """CUDA when there is one and else the CPU, unless `name` says which."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name in ("auto", "cpu"):
        return torch.device("cuda" if gpus else "cpu")
    if int(name.partition(":")[2] or 0) >= gpus:
        raise UsageError(
            f"learner.device = {name!r} asks for a CUDA GPU, but torch {torch.__version__} finds {gpus} here. "
            "Use --device cpu, or leave it out."
        )
    return torch.device(name)


def split_loss(result: Any, size: int) -> list[torch.Tensor]:
    """What a loss function returned, checked, as a list of one to three [size] tensors."""
    parts = list(result) if isinstance(result, tuple | list) else [result]
    shapes = [tuple(part.shape) if isinstance(part, torch.Tensor) else type(part).__name__ for part in parts]
    if not 1 <= len(parts) <= 3 or any(shape != (size,) for shape in shapes):
        raise UsageError(
            f"learner.loss should return a loss for each sample, of shape ({size},), optionally followed by TD errors "
            f"and Q-values of that shape; it returned {', '.join(map(str, shapes))}. Use reduction='none': the "
            "learner applies the importance weights and takes the mean."
        )
    return parts


class DqnUpdate:
    def __init__(self, config: LearnerConfig, network: nn.Module, device: torch.device) -> None:
        self._config, self.device = config, device
        self.online = network.to(device).train()
        self.target = copy.deepcopy(self.online).eval().requires_grad_(False)
        self._parameters = [parameter for parameter in self.online.parameters() if parameter.requires_grad]
        self._optimiser = make_optimiser(config, self._parameters)
        self._loss = make_loss(config)
        self._bf16 = uses_bf16(config, device)
        self.updates = 0

    def calibrate(self, observations: torch.Tensor) -> None:
        """Show the warm-up data to a network that has a `calibrate` method."""
        calibrate: Any = getattr(self.online, "calibrate", None)
        if calibrate:
            with torch.no_grad():
                calibrate(observations.to(self.device))
            self.sync_target()

    def sync_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    def __call__(self, batch: Batch) -> UpdateResult:
        """Take one gradient step. Raises Diverged, before the weights change, if the loss is not finite."""
        batch = batch.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            parts = split_loss(self._loss(self.online, self.target, batch), len(batch.actions))
        self._optimiser.zero_grad()
        (parts[0] * batch.weights).mean().backward()
        if self._config.max_grad_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._config.max_grad_norm, foreach=True)
        losses, *more = seen = torch.stack([part.detach().float() for part in parts]).cpu().numpy()
        if not np.isfinite(seen).all():
            raise Diverged(f"the loss is not finite at update {self.updates + 1:,}")
        self._optimiser.step()
        self.updates += 1
        if self.updates % self._config.target_period_updates == 0:
            self.sync_target()
        q = float(more[1].mean(dtype=np.float64)) if len(more) == 2 else None
        return UpdateResult(float(losses.mean(dtype=np.float64)), more[0] if more else losses, q)
