"""A small run in one process that uses every part of a checkpoint."""

import qfleet
from qfleet.runs.checkpoints import Checkpoints

DQN = {
    "env.stack": 2,
    "actors.envs": 2,
    "exploration": {"decay_steps": 900, "longest_repeat_steps": 8},
    "replay": {"min_size": 100, "capacity": 700, "ratio": 2, "priority_exponent": 0.6, "chunk_steps": 5},
    "learner": {
        "n_step": 3,
        "n_step_start": 4,
        "gamma": 0.99,
        "gamma_start": 0.9,
        "batch_size": 16,
        "prefetch_batches": 2,
        "target_period_updates": 7,
        "publish_period_updates": 5,
        "late_updates": 45,
        "n_step_late": 2,
        "learning_rate_late": 3e-4,
        "target_period_updates_late": 9,
        "weight_average_late": 0.9,
    },
    "runtime.metrics_every_seconds": 3600,  # so that the lines of metrics do not depend on the machine's speed
}
QUIET = {"in_process": True, "progress": False, "device": "cpu"}


def train(run="run", env="keepaway", settings=DQN, **arguments):
    return qfleet.train(env, run=run, settings=settings, **QUIET | {"steps": 1500} | arguments)


def latest(run):
    return Checkpoints(qfleet.Run(run), lambda *_: None).latest()
