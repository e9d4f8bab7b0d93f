"""`qfleet.fit`."""

import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from rich.console import Console
from rich.progress import Progress as Bars

from qfleet import merging, planning, sizing
from qfleet.agent import Agent
from qfleet.common import presets, seeds
from qfleet.common.config import Config
from qfleet.common.errors import UsageError, blame
from qfleet.common.hardware import usable_cores
from qfleet.common.lookups import MAX_CELLS
from qfleet.common.regressors import is_regressor
from qfleet.common.settings import Settings, Source, checked_share, flatten, read_any
from qfleet.common.task import Task
from qfleet.learner.acting_weights import Diverged
from qfleet.learner.batch import Batch
from qfleet.learner.batch_update import BatchUpdate, Fit, diverged
from qfleet.learner.data import Decoded
from qfleet.offline import trust
from qfleet.progress import describe_fits
from qfleet.replay_server.tables.transitions import Columns, Transitions, read
from qfleet.runs import folder, lock, weights
from qfleet.runs.logs import Logs

_SECTIONS_OF_PLAY = ("env", "actors", "exploration", "replay", "budget")
_LINE_EVERY_SECONDS = 5.0
_MOST_FITS, _UNREACHED = 1000, 0.003  # the share of a return that may lie beyond the fits
_REPLAYS_OF_A_ROW, _FEWEST_REPLAY_UPDATES = 50, 5000


def _task(table: Transitions, tabular: bool) -> Task:
    seen = (table.observations, table.next_observations)
    low, high = np.min([array.min(0) for array in seen], axis=0), np.max([array.max(0) for array in seen], axis=0)
    space: Box | Discrete = Box(low, high, dtype=np.float64)
    if tabular:
        if len(low) > 1 or any((array != array.round()).any() for array in seen) or high - low >= MAX_CELLS:
            raise UsageError(
                f"learner.network = 'table' needs one column of whole numbers, spanning up to {MAX_CELLS:,}, as the "
                f"observation; the data has {', '.join(table.features)}."
            )
        space = Discrete(int(high[0] - low[0]) + 1, start=int(low[0]))
    return Task(space, len(table.action_values), action_values=table.action_values, features=table.features)


def _config(given: Settings, task: Task, rows: int) -> Config:
    name = given.get("preset", "fqi")
    preset = presets.load(name)
    if "rounds.episodes" not in preset:
        raise UsageError(f"The preset {name} needs an environment to play. fit takes fqi or batch-replay.")
    usual = flatten(Config().model_dump()) | preset
    for key, value in given.items():
        if (key.partition(".")[0] in _SECTIONS_OF_PLAY or key == "learner.n_step") and value != usual.get(key):
            raise UsageError(f"{key} is a setting of play, and fit has only the table.")
    config = merging.merge(name, given | {"runtime.in_process": True}, task)
    if "rounds.fits" not in given and not is_regressor(config.learner.network):  # there is only one round
        gamma = config.learner.gamma
        horizon = min(_MOST_FITS, math.log(_UNREACHED) / math.log(gamma)) if 0 < gamma < 1 else 0
        replays = max(_FEWEST_REPLAY_UPDATES, _REPLAYS_OF_A_ROW * rows // config.learner.batch_size)
        fits = max(config.rounds.fits, math.ceil(horizon)) if config.rounds.updates > 1 else replays
        config = config.replace(rounds=config.rounds.replace(fits=fits))
    return planning.with_device(config, task)[0]


def _batch(table: Transitions, task: Task, gamma: float) -> Batch:
    now, later = (a.reshape(-1, *task.shape).astype(task.dtype) for a in (table.observations, table.next_observations))
    discounts = np.where(table.terminated, 0, gamma).astype(np.float32)
    columns = now, table.actions, table.rewards.astype(np.float32), discounts, later, np.ones_like(discounts)
    return Batch(*map(torch.from_numpy, columns))


class _Fitting:
    """Runs batch updates on a table, and shows how far they are."""

    def __init__(self, config: Config, task: Task, run: folder.Run, quiet: bool) -> None:
        self._config, self._task, self._run, self._quiet = config, task, run, quiet
        self.fits: list[Fit] = []

    def __call__(self, data: Decoded, label: str) -> tuple[Agent, weights.Weights]:
        update, self.fits = BatchUpdate(self._config, self._task), []
        console, total, line_at = Console(stderr=True, quiet=self._quiet), self._config.rounds.fits, 0.0
        with Bars(console=console, disable=not console.is_terminal, redirect_stdout=False) as bars:
            bar = bars.add_task(label, total=total)
            try:
                for fit in filter(None, update.run(data, seeds.stream(self._config.seed, "rounds"))):
                    self.fits.append(fit)
                    text = f"{label}: fit {fit.fit:,} of at most {total:,}, change in Q {fit.q_change:.2g}"
                    bars.update(bar, description=text, completed=total if fit.converged else fit.fit)
                    if not console.is_terminal and time.monotonic() >= line_at:
                        line_at = time.monotonic() + _LINE_EVERY_SECONDS
                        console.out(f"[{'#' * (20 * fit.fit // total):20}] {text}", highlight=False)
                saved = weights.Weights(update.fitter.arrays(), self._task, data.size, update.fitter.work.updates)
            except Diverged as error:
                raise diverged(self._config, str(error), kept="") from None
        self.samples = update.fitter.work.samples
        return Agent(self._run, self._config, saved), saved


def fit(
    data: Any,
    *,
    preset: str | None = None,
    config: Source = None,
    settings: Mapping[str, Any] | None = None,
    network: str | Callable[..., Any] | None = None,
    run: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    obs: str | Sequence[str] = (),
    action: str = "action",
    reward: str = "reward",
    episode: str | None = None,
    time: str | None = None,
    last_row: str | None = None,
    holdout: float = 0.1,
    progress: bool = True,
) -> folder.Run:
    """Fit Q to a CSV or Parquet file, a data frame or a dict of arrays, in this process. Returns the run folder.

    `obs` to `last_row` name the columns of a log. A first fit leaves out the share `holdout` of the episodes, to
    measure the Bellman error on them; the saved one uses all. `run.fit_report` says how far it can be trusted.
    """
    arguments = {"preset": preset, "seed": seed, "learner.network": network}
    given, holdout = read_any(config) | flatten(settings or {}) | flatten(arguments), checked_share("holdout", holdout)
    path = None if run is None else Path(run).expanduser()
    if path:
        folder.check_free(path)
    columns = Columns(obs.split(",") if isinstance(obs, str) else obs, action, reward, episode, time, last_row)
    return _fit(data, columns, given, path, holdout, quiet=not progress)


def _fit(data: Any, columns: Columns, given: Settings, path: Path | None, holdout: float, quiet: bool) -> folder.Run:
    began, table = time.monotonic(), read(data, columns)
    task = _task(table, tabular=given.get("learner.network") == "table")
    config = _config(given, task, len(table.actions))
    whole = Decoded(_batch(table, task, config.learner.gamma))
    planning.try_network_and_loss(config, task, whole.whole.observations[:1].numpy())
    sizing.check_fit_memory(config, task, whole.size)
    run = folder.create(path, config)
    with lock.held(run.path):
        folder.record_start(run, config, {"cores": usable_cores(), "device": config.learner.device, "bf16": False})
        _fit_into(run, config, task, table, whole, holdout, quiet, began)
    return run


def _fit_into(
    run: folder.Run,
    config: Config,
    task: Task,
    table: Transitions,
    whole: Decoded,
    holdout: float,
    quiet: bool,
    began: float,
) -> None:
    if not quiet:
        print(
            f"Fitting {whole.size:,} transitions in one process: preset {config.preset}, {describe_fits(config)}, "
            f"gamma {config.learner.gamma:g}, rewards unclipped, seed {config.seed}\n{table.reading}\n"
            f"Run folder: {run.path}",
            file=sys.stderr,
        )
    fitting, held = (
        _Fitting(config, task, run, quiet),
        trust.held_out_rows(table, holdout, seeds.stream(config.seed, "holdout")),
    )
    try:
        with blame("The fit"), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            checked = None
            if held.any():
                agent, _ = fitting(Decoded(whole.batch(np.flatnonzero(~held))), "Without the held-out episodes")
                checked = trust.check_on(agent.q_values, whole.batch(np.flatnonzero(held)), table.episodes[held])
            agent, saved = fitting(whole, "On all the data")
            weights.save(run.weights_path, saved)
            last = fitting.fits[-1] if fitting.fits else None
            report = trust.report(table, whole.whole.observations.numpy(), agent.q_values, last, checked)
    except (Exception, KeyboardInterrupt) as error:
        run.write_status("failed" if isinstance(error, Exception) else "stopped", str(error) or "SIGINT")
        raise
    metrics = {
        **{"seconds": round(time.monotonic() - began, 3), "steps": whole.size, "frames": whole.size},
        **{"updates": saved.updates, "samples": fitting.samples, "episodes": report["episodes"], "score": None},
        **{"replay_size": whole.size, "replay_bytes": sum(column.nbytes for column in whole.whole), "actors": 0},
        "q_change": report["q_change"],
    }
    logs = Logs(run)
    logs.add_metrics(metrics)
    logs.add_fits([fit._asdict() for fit in fitting.fits])
    run.write_status("finished", "converged" if report["converged"] else "fits", metrics=metrics, report=report)
