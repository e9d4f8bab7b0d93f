"""From what a user asked for to a checked plan. Every mistake that can be found is found here, before Ray starts."""

import contextlib
import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Discrete

from qfleet import sizing
from qfleet.actors.envs import atari, make_envs, names
from qfleet.common import presets, seeds, usercode
from qfleet.common.config import Config
from qfleet.common.errors import UsageError, blame
from qfleet.common.qfunction import make_network, to_arrays, uses_bf16
from qfleet.common.settings import Settings, checked_count, to_config
from qfleet.common.task import Task
from qfleet.learner.batch import empty_batch
from qfleet.learner.limiter import window_steps
from qfleet.learner.losses import make_loss
from qfleet.learner.update import choose_device, split_loss
from qfleet.runtime.watchdog import Watchdog

_TRIAL_BATCH = 5


@dataclass(frozen=True)
class Plan:
    config: Config  # fully resolved
    task: Task
    device: torch.device
    bf16: bool
    memory: sizing.Memory
    warnings: list[str]


def make_plan(given: Settings, frames: float | str | None = None) -> Plan:
    """`given` holds the user's settings, which win over the preset's. `frames` is a budget in frames."""
    preset = presets.load(given["preset"]) if "preset" in given else {}
    early = to_config({key: value for key, value in given.items() if key.startswith(("env.", "runtime."))})
    with Watchdog(early.runtime.timeout_seconds, "The environment"), blame("The environment"):
        env = names.resolve(early.env, preset.get("env.protocol"))
        if frames is not None:
            frames_per_step = atari.FRAMES_PER_STEP if names.is_atari(env.id) else 1
            given = given | {"budget.steps": math.ceil(checked_count("frames", frames) / frames_per_step)}
        with contextlib.closing(make_envs(env, 2, seeds.stream(0, "trial"))) as envs:
            task, observations = envs.task, envs.observations
            config = _merge(preset or presets.load(_default_preset(task)), given).replace(env=env)
            config, device = _with_device(config)
            trial = sizing.try_out(config, envs)
    config = sizing.place(config, task, device.type == "cuda", trial.seconds_per_step)
    with Watchdog(config.runtime.timeout_seconds, "The network or the loss"), torch.random.fork_rng(devices=[]):
        weights_bytes = _try_network_and_loss(config, task, observations)
    memory = sizing.check_memory(config, task, trial.bytes_per_step, weights_bytes)
    return Plan(config, task, device, uses_bf16(config.learner, device), memory, _warnings(config))


def _default_preset(task: Task) -> str:
    return "fast" if task.images else "tabular" if isinstance(task.observations, Discrete) else "control"


def _merge(preset: Settings, given: Settings) -> Config:
    preset = dict(preset)
    if "budget.minutes" in given or "budget.episodes" in given:
        del preset["budget.steps"]  # the default budget is for runs that have no other sure end
    for choice, options in (("network", ["dueling"]), ("loss", ["double", "advantage"])):
        if usercode.is_name(str(given.get(f"learner.{choice}", ""))):
            for key in (f"learner.{option}" for option in options):
                preset.pop(key, None)
                if given.get(key):
                    raise UsageError(
                        f"{key} is a setting of the built-in {choice}, and would do nothing to your own "
                        f"learner.{choice}. Turn it off, and write it into yours."
                    )
    return to_config(preset | given)


def _with_device(config: Config) -> tuple[Config, torch.device]:
    name, gpus = config.learner.device, config.learner.gpus
    if (gpus and name == "cpu") or (gpus == 0 and name.startswith("cuda")):
        raise UsageError(f"learner.gpus = {gpus:g} contradicts learner.device = {name!r}.")
    if gpus and not torch.cuda.is_available():
        raise UsageError(f"learner.gpus asks for {gpus:g} CUDA GPU, and 0 are available here.")
    name = "cpu" if gpus == 0 else name
    return config.replace(learner=config.learner.replace(device=name)), choose_device(name)


def _try_network_and_loss(config: Config, task: Task, observations: np.ndarray) -> int:
    """Make the network, and check that users' code keeps to its contract. Returns the size of the weights."""
    learner = config.learner
    batch = empty_batch(task, _TRIAL_BATCH)
    batch.observations[:] = batch.next_observations[:] = torch.from_numpy(observations[:1])
    batch.weights.fill_(1)
    with blame("The network"):
        network = make_network(learner, task)
        if usercode.is_name(learner.network):
            for size, training in ((_TRIAL_BATCH, True), (1, False)):
                values = network.train(training)(batch.observations[:size].clone())
                found = tuple(values.shape) if isinstance(values, torch.Tensor) else type(values).__name__
                if found != (size, task.actions):
                    raise UsageError(
                        f"learner.network should return Q-values of shape (batch, actions), here "
                        f"{(size, task.actions)}; it returned {found}."
                    )
            if not any(parameter.requires_grad for parameter in network.parameters()):
                raise UsageError("learner.network has no parameters to train.")
        weights_bytes = sum(array.nbytes for array in to_arrays(network).values())
    with blame("The loss"):
        loss = make_loss(learner)
        if usercode.is_name(learner.loss):
            target = copy.deepcopy(network).eval().requires_grad_(False)
            usercode.check_call(f"The loss {learner.loss}", "online, target, batch", loss, network, target, batch)
            with torch.enable_grad():
                if not split_loss(loss(network.train(), target, batch), _TRIAL_BATCH)[0].requires_grad:
                    raise UsageError("learner.loss returned losses that do not depend on the online network.")
    return weights_bytes


def _warnings(config: Config) -> list[str]:
    warnings, replay = [], config.replay
    first_update = replay.min_size + math.ceil(config.learner.batch_size / replay.ratio)
    if config.budget.steps and config.budget.steps < first_update:
        warnings.append(
            f"Nothing will be learnt: the budget is {config.budget.steps:,} steps, and with replay.min_size = "
            f"{replay.min_size:,} the first update comes after {first_update:,}."
        )
    if window_steps(config) > replay.capacity / 4:
        warnings.append(
            f"Up to {window_steps(config):,} steps can be in flight, against a replay.capacity of "
            f"{replay.capacity:,}. Raise it, or use fewer actors or environments."
        )
    return warnings
