"""`qfleet.train`."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from qfleet.common.errors import UsageError, blame
from qfleet.common.hardware import usable_cores
from qfleet.common.settings import Settings, Source, flatten, read_any
from qfleet.planning import Plan, make_plan
from qfleet.progress import Progress
from qfleet.runs import folder
from qfleet.runtime.in_process import InProcess
from qfleet.runtime.signals import StopRequest
from qfleet.runtime.supervisor import Supervisor
from qfleet.runtime.transport import Transport

Code = str | Callable[..., Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run. Its weights are saved in `run`, unless it was still starting."""

    def __init__(self, run: folder.Run) -> None:
        super().__init__(f"The run in {run.path} was stopped")
        self.run = run


def train(
    env: Code | None = None,
    *,
    preset: str | None = None,
    config: Source = None,
    settings: Mapping[str, Any] | None = None,
    network: Code | None = None,
    loss: Code | None = None,
    run: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    steps: int | float | str | None = None,
    frames: int | float | str | None = None,
    episodes: int | str | None = None,
    minutes: float | None = None,
    target_score: float | None = None,
    actors: int | None = None,
    shards: int | None = None,
    device: str | None = None,
    in_process: bool | None = None,
    progress: Progress | bool = True,
) -> folder.Run:
    """Train an agent, and return its run folder.

    `env` is an Atari game, a Gymnasium id, or a function or class that makes an environment. `config` is a TOML file
    or a dict, and `settings` a dict; both take nested or dotted keys. Later wins: preset, config, settings, the other
    arguments. The first limit reached ends the run.

    Raises UsageError for bad input, before anything starts; RunFailed if a part raises, dies, freezes or diverges;
    and Interrupted after Ctrl-C or SIGTERM.
    """
    began = time.monotonic()
    if steps is not None and frames is not None:
        raise UsageError("Give the budget in steps or in frames, not both.")
    if not (env is None or isinstance(env, str) or callable(env)):
        raise UsageError("Each actor makes its own environments: pass a name, or a function or class that makes one.")
    if isinstance(network, torch.nn.Module):
        raise UsageError("Each part makes its own network: pass a class, or a function that makes one.")
    arguments = {
        "preset": preset,
        "seed": seed,
        "env.id": env,
        "actors.count": actors,
        "replay.shards": shards,
        "learner": {"network": network, "loss": loss, "device": None if device is None else str(device)},
        "budget": {"steps": steps, "episodes": episodes, "minutes": minutes, "target_score": target_score},
        "runtime.in_process": in_process,
    }
    base = read_any(config)
    path = None if run is None else Path(run).expanduser()
    if path:
        folder.check_free(path)
    given = base | flatten(settings or {}) | flatten(arguments)
    plan = make_plan(given, frames)
    transport = _transport(plan)
    view = progress if isinstance(progress, Progress) else Progress(quiet=not progress)
    hardware = {"cores": usable_cores(), "device": str(plan.device), "bf16": plan.bf16}
    plan.warnings.extend(_mismatches(base, given))
    made = folder.create(path, plan.config, hardware)
    stop = StopRequest()
    with stop.listening(), blame("The supervisor"):
        _supervise(plan, made, transport, stop, view, began)
    if stop.received:
        raise Interrupted(made)
    return made


def _mismatches(file: Settings, given: Settings) -> list[str]:
    return [
        f"The config has {key} = {file[key]}, and its other settings win over the defaults for {given[key]}."
        for key in ("preset", "env.id")
        if key in file and file[key] != given[key]
    ]


def _transport(plan: Plan) -> Transport:
    config = plan.config
    if config.runtime.in_process:
        return InProcess(config, plan.task)
    from qfleet.runtime.on_ray import OnRay  # so that nothing else needs Ray

    # Ray picks the GPU, and hides the others from the learner. So one that is named by number is not asked of Ray.
    gpus = (config.learner.gpus or 1.0) if plan.device == torch.device("cuda") else 0.0
    return OnRay(config, plan.task, plan.memory.object_store_bytes, gpus, torch.cuda.device_count() if gpus else 0)


def _supervise(
    plan: Plan, run: folder.Run, transport: Transport, stop: StopRequest, view: Progress, began: float
) -> None:
    """Run the parts, and record in the folder how it ended."""
    try:
        view.begin(plan, run)
        with transport, torch.enable_grad():
            if transport.dashboard:
                view.say(f"Ray dashboard: {transport.dashboard}")
            run.write_status("running", processes=transport.processes)
            supervisor = Supervisor(plan.config, plan.task, run, transport, stop, view.show, view.warn, began)
            reason = supervisor.run()
            run.write_status("stopped" if reason.startswith("SIG") else "finished", reason, metrics=supervisor.metrics)
    except KeyboardInterrupt:
        stop.received = stop.received or signal.SIGINT
        if run.status["state"] == "running":
            run.write_status("stopped", stop.received.name)
    except Exception as error:
        with contextlib.suppress(OSError):
            run.write_status("failed", str(error))
        raise
    finally:
        view.end()
