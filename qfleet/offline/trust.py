"""What a user needs to know in order to trust a policy that was fitted to a table."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from qfleet.learner.batch import Batch
from qfleet.learner.batch_update import Fit
from qfleet.learner.losses import bellman_target
from qfleet.replay_server.tables.transitions import Transitions

QValues = Callable[[np.ndarray], np.ndarray]

_FEWEST_EPISODES = 10  # below this, runs of rows are held out in their place
_FEWEST_ROWS = 50
_RUNS_OF_ROWS = 20
_THIN_ROWS, _THIN_SHARE_OF_EVEN = 30, 0.05
_MOST_ROWS_CHECKED = 100_000


def held_out_rows(table: Transitions, share: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of about that share of the episodes. It is empty if there is too little data."""
    rows = len(table.episodes)
    groups = np.unique(table.episodes, return_inverse=True)[1]
    if groups.max() + 1 < _FEWEST_EPISODES:
        groups = np.arange(rows) * _RUNS_OF_ROWS // rows
    count = int(groups.max()) + 1
    held = min(count - 1, math.ceil(share * count)) if rows >= _FEWEST_ROWS else 0
    return np.isin(groups, rng.permutation(count)[:held])


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def check_on(q_values: QValues, batch: Batch, episodes: np.ndarray) -> dict[str, Any]:
    """How a Q-function does on transitions that it was not fitted to."""

    def as_network(observations: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(q_values(observations.numpy()))

    values, actions = q_values(batch.observations.numpy()), batch.actions.numpy()
    taken = values[np.arange(len(actions)), actions]
    return {
        "rows": len(actions),
        "episodes": len(np.unique(episodes)),
        "bellman_error": _rms(bellman_target(as_network, as_network, batch).numpy() - taken),
        "typical_q": _rms(taken),
        "typical_reward": _rms(batch.returns.numpy()),
    }


def report(
    table: Transitions, observations: np.ndarray, q_values: QValues, last: Fit | None, held_out: Any
) -> dict[str, Any]:
    rows, count = len(table.actions), len(table.action_values)
    checked = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS_CHECKED]
    greedy = q_values(observations[checked]).argmax(1)
    logged, chosen = np.bincount(table.actions, minlength=count), np.bincount(greedy, minlength=count)
    return {
        "rows": rows,
        "episodes": len(np.unique(table.episodes)),
        "rewards_vary": bool(np.ptp(table.rewards)),
        "fits": last and last.fit,
        "converged": bool(last and last.converged),
        "q_change": last and last.q_change,
        "largest_q": last and last.largest_q,
        "held_out": held_out,
        "agreement": float(np.mean(greedy == table.actions[checked])),
        "actions": [
            {
                "action": value,
                "rows": int(logged[action]),
                "log_share": float(logged[action] / rows),
                "policy_share": float(chosen[action] / len(greedy)),
                "thin": bool(logged[action] < max(_THIN_ROWS, _THIN_SHARE_OF_EVEN * rows / count)),
            }
            for action, value in enumerate(table.action_values)
        ],
    }
