"""The DQN update: one gradient step, and the target network."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from qfleet.common.config import LearnerConfig
from qfleet.common.errors import UsageError
from qfleet.common.layers import Dense, store_in_bf16
from qfleet.common.networks import use_kernels
from qfleet.common.qfunction import from_arrays, to_array, to_arrays, uses_bf16
from qfleet.learner import aside
from qfleet.learner.batch import Batch
from qfleet.learner.losses import make_loss
from qfleet.learner.optimisers import Optimiser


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
    """Its shapes are fixed, and it never waits for the device."""

    def __init__(self, config: LearnerConfig, network: nn.Module, device: torch.device) -> None:
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            torch.cuda.set_device(device)
        self._config, self.device, self._bf16 = config, device, uses_bf16(config, device)
        self.online = network.to(device).train()
        if device.type == "cpu":
            use_kernels(self.online, self._bf16)
        self.target = copy.deepcopy(self.online).eval().requires_grad_(False)
        longest_period = max(config.target_period_updates, config.target_period_updates_late or 1)
        if self._bf16:
            store_in_bf16(self.target)
        elif longest_period == 1 and not config.runs_users_code:
            self.target = self.online  # a built-in network acts the same in training, so there is nothing to copy
        self.parameter_names = [name for name, _ in self.online.named_parameters(remove_duplicate=False)]
        self._weights: list[torch.Tensor] = [weight for weight in self.online.parameters() if weight.requires_grad]
        self._optimiser = Optimiser(config, self._weights)
        self._aside: list[aside.TrainedAside] = []
        self._loss = make_loss(config)
        self.updates = 0

    def train_dense_layers_aside(self) -> None:
        """Before the first step, on a CPU. It needs Adam, and no clipping, which takes every gradient at once."""
        suits = self._config.optimiser == "adam" and not self._config.max_grad_norm
        for layer in self.online.modules():
            if suits and isinstance(layer, Dense) and layer.fused:
                self._weights = [weight for weight in self._weights if weight is not layer.weight]
                self._optimiser = Optimiser(self._config, self._weights)
                self._aside.append(aside.TrainedAside(layer, self._config, self._bf16, lambda: self.learning_rate))

    @property
    def learning_rate(self) -> float:
        return self._config.value_after("learning_rate", self.updates)

    def keeps_target_until(self, updates: int) -> bool:
        """Whether the target network will be the same as now after this many updates."""
        return self._config.target_copies_after(updates) == self._config.target_copies_after(self.updates)

    def state(self) -> list[torch.Tensor]:
        """Every tensor that a gradient step changes."""
        of_layers_aside = [tensor for layer in self._aside for tensor in layer.state()]
        return [*self.online.parameters(), *self.online.buffers(), *of_layers_aside, *self._optimiser.state()]

    def _optimiser_state(self) -> dict[str, torch.Tensor]:
        by_weight = self._optimiser.state_by_weight()
        for layer in self._aside:
            by_weight |= layer.optimiser.state_by_weight()
        named = self.online.named_parameters()
        return {
            f"{name}/{kind}": tensor for name, weight in named for kind, tensor in by_weight.get(weight, {}).items()
        }

    def save(self) -> dict[str, Any] | None:
        """Copies that name no device; or None if the weights are no longer finite."""
        online = to_arrays(self.online)
        if not all(np.isfinite(online[name]).all() for name in self.parameter_names):
            return None
        return {
            "online": online,
            "target": to_arrays(self.target),
            "optimiser": {name: to_array(tensor) for name, tensor in self._optimiser_state().items()},
            "updates": self.updates,
            "random": torch.get_rng_state().numpy(),
            "cuda_random": torch.cuda.get_rng_state().numpy() if self.device.type == "cuda" else None,
        }

    def load(self, state: dict[str, Any]) -> None:
        """Before the first step."""
        from_arrays(self.target, state["target"])
        from_arrays(self.online, state["online"])
        for name, tensor in self._optimiser_state().items():
            tensor.copy_(torch.tensor(state["optimiser"][name]))
        self.updates = state["updates"]
        torch.set_rng_state(torch.tensor(state["random"]))
        if self.device.type == "cuda" and state.get("cuda_random") is not None:
            torch.cuda.set_rng_state(torch.tensor(state["cuda_random"]))

    def calibrate(self, observations: torch.Tensor) -> None:
        """Show the warm-up data to a network that has a `calibrate` method."""
        calibrate: Any = getattr(self.online, "calibrate", None)
        if calibrate:
            with torch.no_grad():
                calibrate(observations.to(self.device))
            self._sync_target()

    def _sync_target(self) -> None:
        if self.target is not self.online:
            self.target.load_state_dict(self.online.state_dict())

    @torch.no_grad()
    def restart_from(self, parameters: list[torch.Tensor]) -> None:
        """Put these in the place of the online network's, and have the optimiser forget its past."""
        torch._foreach_copy_(list(self.online.parameters()), parameters)
        torch._foreach_zero_(self._optimiser.state())
        self._sync_target()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._bf16, cache_enabled=False)

    def target_values(self, observations: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), self._autocast():
            return self.target(observations)

    def values(self, observations: torch.Tensor) -> torch.Tensor:
        """The online network's Q-values, on the CPU."""
        with torch.no_grad(), self._autocast():
            values = self.online.eval()(observations.to(self.device, copy=True))
        self.online.train()
        return values.detach().to("cpu", torch.float32, copy=True)

    def gradient_step(self, batch: Batch, target_values: torch.Tensor | None = None) -> torch.Tensor:
        """Train on a batch that is on the device. Returns [1 to 3, batch]: what the loss function did.

        `target_values` are those of the next observations, if they are already known.
        """
        target: Any = self.target if target_values is None else lambda _: target_values
        with self._autocast():
            parts = split_loss(self._loss(self.online, target, batch), len(batch.actions))
        (parts[0] * batch.weights).mean().backward()
        self._optimiser.step(self.learning_rate)
        return torch.stack([part.detach().float() for part in parts])

    def count(self) -> None:
        """Count a gradient step, and copy the target network when it is due."""
        if not self.keeps_target_until(self.updates + 1):
            self._sync_target()
        self.updates += 1  # only now, since prefetching reads it to know which target network is in place
