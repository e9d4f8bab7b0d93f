"""`qfleet.train`."""

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from qfleet import resuming
from qfleet.common.config import Config
from qfleet.common.errors import RunFailed, UsageError, blame
from qfleet.common.hardware import usable_cores
from qfleet.common.settings import Settings, Source, flatten, read_any, without_schedules
from qfleet.planning import Plan, make_plan
from qfleet.progress import Progress
from qfleet.runs import folder, lock
from qfleet.runs import mirror as mirrors
from qfleet.runs.checkpoints import Checkpoints, State
from qfleet.runs.folder import Run
from qfleet.runtime.cluster import joined
from qfleet.runtime.in_process import InProcess
from qfleet.runtime.signals import StopRequest
from qfleet.runtime.supervisor import Damage, Outside, Supervisor
from qfleet.runtime.tally import limits_reached
from qfleet.runtime.transport import Transport

Code = str | Callable[..., Any]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run. It is saved in `run`, unless it was still starting."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"The run in {run.path} was stopped")
        self.run = run


def settings_of_flags(
    preset: str | None,
    seed: int | None,
    network: Code | None,
    loss: Code | None,
    budget: dict[str, Any],
    actors: int | None,
    shards: int | None,
    device: str | None,
    address: str | None,
    in_process: bool | None,
) -> Settings:
    if isinstance(network, torch.nn.Module):
        raise UsageError("Each part makes its own network: pass a class, or a function that makes one.")
    if address is not None and in_process:
        raise UsageError("Give --address or --in-process, not both.")
    learner = {"network": network, "loss": loss, "device": None if device is None else str(device)}
    placement = {"actors.count": actors, "replay.shards": shards, "runtime.in_process": in_process}
    placement |= {} if address is None else {"runtime.in_process": False}
    return flatten({"preset": preset, "seed": seed, "learner": learner, "budget": budget} | placement)


def train(
    env: Code | None = None,
    *,
    preset: str | None = None,
    config: Source = None,
    settings: Mapping[str, Any] | None = None,
    network: Code | None = None,
    loss: Code | None = None,
    run: str | os.PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
    steps: int | float | str | None = None,
    frames: int | float | str | None = None,
    episodes: int | str | None = None,
    minutes: float | None = None,
    target_score: float | None = None,
    actors: int | None = None,
    shards: int | None = None,
    device: str | None = None,
    address: str | None = None,
    in_process: bool | None = None,
    mirror: str | None = None,
    progress: Progress | bool = True,
) -> Run:
    """Train an agent, and return its run folder.

    `env` is an Atari game, a Gymnasium id, or a function or class that makes an environment. `config` is a TOML file
    or a dict, and `settings` a dict; both take nested or dotted keys. Later wins: preset, config, settings, the other
    arguments. The first limit reached ends the run. With `resume`, a run that is already in `run` goes on.
    `address` is a Ray cluster to join, and `mirror` a place in object storage to copy checkpoints to.

    Raises UsageError for bad input, before anything starts; RunFailed if a part keeps failing or Q diverges;
    and Interrupted after Ctrl-C or SIGTERM.
    """
    began = time.monotonic()
    if steps is not None and frames is not None:
        raise UsageError("Give the budget in steps or in frames, not both.")
    if not (env is None or isinstance(env, str) or callable(env)):
        raise UsageError("Each actor makes its own environments: pass a name, or a function or class that makes one.")
    if mirrors.is_url(run):
        raise UsageError("--run takes a folder. To keep a copy in object storage, add --mirror URL.")
    budget = {"steps": steps, "episodes": episodes, "minutes": minutes, "target_score": target_score}
    flags = settings_of_flags(preset, seed, network, loss, budget, actors, shards, device, address, in_process)
    base = read_any(config)
    path = None if run is None else Path(run).expanduser()
    if resume and path is None:
        raise UsageError("--resume needs --run, to know which run to start or go on with.")
    given = flatten(settings or {}) | flags | flatten({"env.id": env})
    given = without_schedules(base, given) | given
    view = _view(progress)
    damage, start = Damage(), None
    with contextlib.ExitStack() as stack:
        cluster = None if given.get("runtime.in_process") else stack.enter_context(joined(address))
        if path and resume:
            folder.clear_unborn(path)
        if path and resume and mirror and not (path / "config.toml").exists():
            wanted = make_plan(given, frames, cluster).config if "env.id" in given else None
            _fetch_if_same(mirror, path, wanted, given, view)
        if path and resume and (path / "config.toml").exists():
            made = Run(path)
            mirror = mirror or mirrors.url_of(made)
            finished = made.status["state"] == "finished"
            stack.enter_context(lock.held(made.path))
            checkpoints = Checkpoints(made, damage)
            start = checkpoints.latest()
            new_budget = frames is not None or resuming.changes_budget(made.config, given)
            if not (given or new_budget) and _is_done(finished, made.config, start):  # it need not fit this machine
                return _leave_finished(made, mirror, view)
            plan = make_plan(resuming.settings_to_resume(made, given, start, new_budget), frames, cluster)
            resuming.check_unchanged(made.config, plan.config)
            if _is_done(finished, plan.config, start):
                return _leave_finished(made, mirror, view)
            transport = _transport(plan)
            start = start and resuming.point_of_departure(checkpoints, start, plan.config)
        else:
            if path:
                folder.check_free(path)
            if mirror is not None:
                mirrors.check_free(mirror)
            plan = make_plan(given, frames, cluster)
            transport = _transport(plan)
            plan.warnings.extend(_mismatches(base, given))
            made = folder.create(path, plan.config)
            stack.enter_context(lock.held(made.path))
            checkpoints = Checkpoints(made, damage)
        stop = StopRequest()
        with stop.listening(), blame("The supervisor"), _mirrored(mirror, made, view) as mirroring:
            outside = Outside(stop, view, mirroring, plan.check_scale)
            _supervise(plan, made, transport, outside, view, began, (checkpoints, start, damage))
    if stop.received:
        raise Interrupted(made)
    return _once_safe(made, mirroring)


def resume(run: str | os.PathLike[str], *, folder: str | os.PathLike[str] | None = None, **arguments: Any) -> Run:
    """Go on with a run from its last whole checkpoint. It takes the arguments of `train`.

    `run` is its folder, or the URL of its mirror, which is fetched into `folder` or a new one under ./runs.
    Only the budget, which is the run's total, and the placement can change.
    """
    if mirrors.is_url(run):
        into = None if folder is None else Path(folder).expanduser()
        run = _fetch(str(run), into, _view(arguments.get("progress", True)))
    elif folder is not None:
        raise UsageError("--run is for a run that is fetched from its mirror's URL. A folder goes on where it is.")
    return train(run=Run(run), resume=True, **arguments)


def _fetch(url: str, into: Path | None, view: Progress) -> Run:
    run = mirrors.fetch(url, into)
    view.say(f"Fetched into {run.path}")
    return run


def _fetch_if_same(url: str, into: Path, wanted: Config | None, given: Settings, view: Progress) -> None:
    """A command that would start another run than the mirror's must not pass that one off as its own."""
    if held := mirrors.config_in(url):
        chosen = {*given, *flatten(held.model_dump(exclude_unset=True))}  # not what its preset has gained since
        if wanted and (change := resuming.first_change(held, wanted, chosen)):
            raise UsageError(
                "The mirror {0} holds another run: {1} is {2!r} there, not {3!r}. Choose another --mirror, or go on "
                "with that run: qfleet resume {0}".format(shlex.quote(url), *change)
            )
        _fetch(url, into, view)


def _view(progress: Progress | bool) -> Progress:
    return progress if isinstance(progress, Progress) else Progress(quiet=not progress)


def _is_done(finished: bool, config: Config, start: State | None) -> bool:
    return bool(start and finished and limits_reached(config.budget, start["tally"], start["seconds"]))


def _leave_finished(run: Run, mirror: str | None, view: Progress) -> Run:
    with _mirrored(mirror, run, view) as mirroring:
        view.say(f"The run in {run.path} has used its budget. To go on, give it a larger one.")
    return _once_safe(run, mirroring)


@contextlib.contextmanager
def _mirrored(url: str | None, run: Run, view: Progress) -> Iterator[mirrors.Mirror | None]:
    if url is None:
        yield None
        return
    mirror = mirrors.Mirror(url, run)
    try:
        with mirror:
            view.say(f"Mirror: {mirror.url}")
            yield mirror
    finally:
        for message in mirror.take_messages():
            view.warn(message)


def _once_safe(run: Run, mirror: mirrors.Mirror | None) -> Run:
    """A job that succeeds may have its disk deleted."""
    if mirror and mirror.is_behind:
        path = shlex.quote(str(run.path))
        raise RunFailed(f"The run is saved, but its end is not in the mirror. To upload it: qfleet resume {path}")
    return run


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
    from qfleet.runtime.ray_requests import Needs

    if plan.cluster:  # the learner's node may have a GPU that it was not given
        config = config.replace(learner=config.learner.replace(device=plan.device.type))
    needs = Needs(plan.gpus, plan.memory.replay_bytes, plan.memory.object_store_bytes)
    return OnRay(config, plan.task, needs, plan.cluster)


def _supervise(
    plan: Plan,
    run: Run,
    transport: Transport,
    outside: Outside,
    view: Progress,
    began: float,
    past: tuple[Checkpoints, State | None, Damage],
) -> None:
    """Run the parts, and record in the folder how it ended."""
    ended, stop = False, outside.stop
    try:
        folder.record_start(run, plan.config, {"cores": usable_cores(), "device": str(plan.device), "bf16": plan.bf16})
        view.begin(plan, run)
        if start := past[1]:
            view.say(f"Going on from the checkpoint at step {start['steps']:,}")
        with transport, torch.enable_grad():
            supervisor = Supervisor(plan.config, plan.task, run, transport, outside, began, past)
            reason = supervisor.run()
            state = "stopped" if reason == "stop" or reason.startswith("SIG") else "finished"
            run.write_status(state, reason, **{"metrics": supervisor.metrics} if supervisor.metrics else {})
            ended = True
    except KeyboardInterrupt:
        stop.received = stop.received or signal.SIGINT
        if not ended:
            run.write_status("stopped", stop.received.name)
    except Exception as error:
        with contextlib.suppress(OSError):
            run.write_status("failed", str(error))
        raise
    finally:
        view.end()
