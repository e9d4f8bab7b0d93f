"""`qfleet.sweep`."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Any

from qfleet.actors.envs import names
from qfleet.common import usercode
from qfleet.common.errors import UsageError
from qfleet.common.settings import Source, checked_count, checked_share, flatten, read_any, without_schedules
from qfleet.progress import Progress
from qfleet.results import evaluation
from qfleet.runs.mirror import holds_run
from qfleet.runtime.cluster import joined
from qfleet.sweeping import grid, job, outline, record
from qfleet.sweeping.grid import SweepRun
from qfleet.sweeping.packing import Need, pack
from qfleet.sweeping.running import Runner
from qfleet.training import Code, settings_of_flags

__all__ = ["Sweep", "SweepInterrupted", "SweepRun", "sweep"]


@dataclass(frozen=True)
class Sweep:
    """The runs that were asked for. `path` may hold others too, from earlier calls."""

    path: Path
    runs: list[SweepRun]
    outline: str

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def unfinished(self) -> list[SweepRun]:
        return [run for run in self.runs if run.state != "finished"]


class SweepInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the sweep. The same call goes on with it."""

    def __init__(self, sweep: Sweep, signal: Signals) -> None:
        done = len(sweep.runs) - len(sweep.unfinished)
        super().__init__(f"The sweep in {sweep.path} was stopped with {done:,} of {len(sweep.runs):,} runs finished.")
        self.sweep, self.signal = sweep, signal


def sweep(
    envs: Code | Iterable[Code],
    *,
    seeds: int | str | Iterable[int] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    jobs: int | None = None,
    eval_episodes: int | str = 30,
    eval_protocol: str | None = None,
    eval_epsilon: float | None = None,
    preset: str | None = None,
    config: Source = None,
    settings: Mapping[str, Any] | None = None,
    network: Code | None = None,
    loss: Code | None = None,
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
    address: str | None = None,
    mirror: str | None = None,
    progress: bool = True,
) -> Sweep:
    """Train and evaluate a run for each environment, seed and combination of the values in `vary`.

    `envs` are as for `train`, or "atari57", "nature49" or "atari5". `vary` maps dotted settings to their values. It
    also takes the arguments of `train`, but for `run` and `resume`. `jobs` runs go at once, by default as many as fit.
    Called again, it skips what is finished and resumes the rest.

    A run that fails ends no other, and is in the result's `unfinished`. Raises UsageError for bad input, before
    anything starts; and SweepInterrupted after Ctrl-C or SIGTERM.
    """
    vary, view = vary or {}, Progress(quiet=not progress)
    jobs = None if jobs is None else checked_count("jobs", jobs)
    budget = {"steps": steps, "episodes": episodes, "minutes": minutes, "target_score": target_score}
    flags = settings_of_flags(preset, seed, network, loss, budget, actors, shards, device, address, in_process)
    given = flatten(settings or {}) | flags
    if frames is not None and "budget.steps" in {*given, *vary}:
        raise UsageError("Give the budget in steps or in frames, not both.")
    if clash := [key for key in ("env.id", *vary, *["seed"] * (seeds is not None)) if key in given]:
        raise UsageError(f"{clash[0]} differs from run to run, so it cannot also be set for all of them.")
    base = without_schedules(read_any(config), {*given, *vary})
    shared = {key: value for key, value in (base | given).items() if key not in vary and key != "env.id"}
    if frames is not None:  # which wins over a file's budget, as in `train`
        shared.pop("budget.steps", None)
    only_seed = shared.pop("seed", 0)
    runs, implied = grid.lay_out(envs, only_seed if seeds is None else seeds, vary, shared)
    playing = _evaluation(runs, eval_episodes, eval_protocol, eval_epsilon)
    others = {"frames": frames, "vary": sorted(vary)} | {f"eval_{name}": value for name, value in playing.items()}
    identity = record.identity(shared | implied | others)
    path = record.default_folder(identity) if out is None else Path(out).expanduser()
    book = record.Record(path, identity, runs)
    if not dry_run:
        book.check_free()
    book.survey()
    if all(run.state == "finished" for run in runs):
        return Sweep(path, runs, f"Every run in {path} is finished.")
    if mirror is not None:
        holds_run(mirror)  # raises if the URL is bad, or the store cannot be reached
    if not dry_run:
        job.warm_up()
    with contextlib.nullcontext() if shared.get("runtime.in_process") else joined(address) as cluster:
        room = pack(runs, frames, jobs, cluster)
        head = cluster and sys.modules["ray"].get_runtime_context().gcs_address  # the caller may have connected
    configs = {id(run.need.plan): run.need.plan.config for run in runs if run.need}
    codes = {key: usercode.packed(config.code_names, config.env.id) for key, config in configs.items()}
    result = Sweep(path, runs, outline.describe(path, runs, room))
    for warning in outline.warnings(path, runs, room):
        view.warn(warning)
    if dry_run:
        return result

    def order(run: SweepRun, need: Need, environment: dict[str, str]) -> job.Order:
        copy = mirror and book.mirror_of(run, mirror)
        training = {"settings": need.settings | run.settings, "address": need.plan.cluster and head, "mirror": copy}
        config, code = need.plan.config, codes[id(need.plan)]
        rest = None if run.state == "trained" and not mirror else training  # its last upload may be owed
        return job.Order((path / run.name).absolute(), rest, playing, config, environment, code)

    with book.claimed():
        view.say(result.outline)
        if received := Runner(runs, book, room, order, view).run():
            raise SweepInterrupted(result, received)
    return result


def _evaluation(
    runs: list[SweepRun], episodes: int | str, protocol: str | None, epsilon: float | None
) -> dict[str, Any]:
    """The arguments of `evaluate`, checked now and not after hours of training."""
    evaluation.checked_rules(protocol, None)
    if protocol and (other := next((run.env for run in runs if not names.is_atari(run.env)), None)):
        raise UsageError(f"Protocols apply only to Atari games, not to {other}.")
    return {
        "episodes": checked_count("eval_episodes", episodes),
        "protocol": protocol,
        "epsilon": None if epsilon is None else checked_share("eval_epsilon", epsilon),
    }
