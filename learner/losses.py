"""The Bellman target and the built-in losses, which follow the same contract as a user's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qfleet.common import usercode
from qfleet.common.config import LearnerConfig
from qfleet.common.errors import UsageError, unknown
from qfleet.learner.batch import Batch

Q = Callable[[torch.Tensor], torch.Tensor]
# (online, target, batch) -> losses, or (losses, TD errors), or (losses, TD errors, Q-values); each is [batch].
Loss = Callable[[nn.Module, nn.Module, Batch], Any]

_PENALTIES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "huber": functools.partial(nn.functional.huber_loss, reduction="none"),  # its slope is the error clipped to +-1
    "squared": lambda q, y: 0.5 * (q - y).square(),
}


@torch.no_grad()
def bellman_target(online: Q, target: Q, batch: Batch, double: bool = False) -> torch.Tensor:
    """[batch] n-step targets. With `double` (van Hasselt et al. 2016) the online network picks the next action."""
    later = target(batch.next_observations).float()
    chosen = (online(batch.next_observations) if double else later).argmax(1, keepdim=True)
    return batch.returns + batch.discounts * later.gather(1, chosen)[:, 0]


def dqn_loss(
    online: nn.Module, target: nn.Module, batch: Batch, penalty: str, double: bool, advantage: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Advantage learning (Bellemare et al. 2016) lowers the target by a share of the online network's action gap."""
    y = bellman_target(online, target, batch, double)
    values = online(batch.observations).float()
    q = values.gather(1, batch.actions[:, None])[:, 0]
    if advantage:
        y = y - advantage * (values.detach().amax(1) - q.detach())
    return _PENALTIES[penalty](q, y), y - q.detach(), q.detach()


def make_loss(config: LearnerConfig) -> Loss:
    if usercode.is_name(config.loss):
        return usercode.resolve(config.loss)
    if config.loss not in _PENALTIES:
        raise UsageError(f"{unknown('learner.loss', config.loss, _PENALTIES)} Name your own as my_module:my_loss.")
    return functools.partial(dqn_loss, penalty=config.loss, double=config.double, advantage=config.advantage)
