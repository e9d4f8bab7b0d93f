"""The run folder: claiming one, and reading it."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.common import settings, usercode
from qfleet.common.config import MOST_ACTORS, Config
from qfleet.common.errors import UsageError
from qfleet.runs import lock, scaling
from qfleet.runs.files import exists, write_atomically

if TYPE_CHECKING:
    import polars

_PACKAGES = ("qfleet", "torch", "ray", "numpy", "numba", "gymnasium", "ale-py", "scikit-learn")
_RUNNING: dict[str, Any] = {"state": "running", "reason": None, "processes": []}
_LONGEST_LINES_BYTES = 8192
_RETIRED_SETTINGS = ("learner.weight_decay_late",)  # which stored runs may hold


class Run:
    """A run folder, finished or not."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config_path = self.path / "config.toml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.episodes_path = self.path / "episodes.jsonl"
        self.fits_path = self.path / "fits.jsonl"
        self.events_path = self.path / "events.jsonl"
        self.evaluations_path = self.path / "evaluations.jsonl"
        self.stop_path = self.path / "stop"
        self.status_path = self.path / "status.json"
        self.weights_path = self.path / "checkpoints" / "weights.safetensors"
        try:
            if not (exists(self.config_path) and self.config_path.is_file()):
                raise UsageError(f"{path} is not a run folder: it has no config.toml.")
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> Config:
        return settings.to_config(settings.read_file(self.config_path, without=_RETIRED_SETTINGS))

    @property
    def metrics(self) -> polars.DataFrame:
        """A row every few seconds, and one at the end."""
        return _read_table(self.metrics_path, ["seconds", "steps", "frames", "updates", "samples", "episodes", "score"])

    @property
    def episodes(self) -> polars.DataFrame:
        """A row for each whole training game."""
        return _read_table(self.episodes_path, ["seconds", "steps", "actor", "score", "length", "truncated"])

    @property
    def fits(self) -> polars.DataFrame:
        """For the batch methods, the change in Q from fit to fit."""
        return _read_table(self.fits_path, ["round", "fit", "q_change", "largest_q", "converged"])

    @property
    def evaluations(self) -> polars.DataFrame:
        """A row for each evaluation during training."""
        return _read_table(self.evaluations_path, ["seconds", "steps", "mean", "scores"])

    @property
    def fit_report(self) -> dict[str, Any]:
        """For a run made by `fit`, how far it can be trusted."""
        if "report" not in self.status:
            raise UsageError(f"{self.path} has no report: it is not a finished run of `fit`.")
        return self.status["report"]

    @property
    def status(self) -> dict[str, Any]:
        """`state`, `reason`, `processes` and, once the run has ended, its last `metrics`."""
        alive = lock.is_held(self.path)
        status = _read_json(self.status_path) or _RUNNING.copy()
        if status["state"] == "running" and not alive and not lock.is_held(self.path):
            return {"state": "failed", "reason": "The supervisor died without recording an end.", "processes": []}
        return _RUNNING.copy() if alive and status["state"] != "running" else status

    @property
    def last_metrics(self) -> dict[str, Any]:
        """The newest line of `metrics`, or an empty dict."""
        if not exists(self.metrics_path):
            return {}
        with self.metrics_path.open("rb") as file:
            file.seek(max(0, self.metrics_path.stat().st_size - _LONGEST_LINES_BYTES))
            return json.loads(file.read().rpartition(b"\n")[0].rpartition(b"\n")[2] or b"{}")

    @property
    def events(self) -> polars.DataFrame:
        """A row for each resume, restart, scaling, failed save and damaged file."""
        return _read_table(self.events_path, ["seconds", "steps", "event", "message"])

    def stop(self) -> bool:
        """Have the run save and exit, and wait until it has. Returns whether it was running."""
        running = lock.is_held(self.path)
        if running and not self.config.env.id:
            raise UsageError("A fit has nothing to save until it ends. Press Ctrl-C to give it up.")
        try:
            while lock.is_held(self.path):
                self.stop_path.touch()
                time.sleep(0.1)
            if running:
                self.stop_path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write {self.stop_path}: {error.strerror}. Send the run SIGTERM.") from None
        return running

    def scale(self, actors: int) -> None:
        """Have the live run go on with this many actors. It returns when the run has agreed, not when they all play."""
        actors = settings.checked_count("actors", actors)
        if actors > MOST_ACTORS:
            raise UsageError(f"A run can have at most {MOST_ACTORS:,} actors.")
        if not self.config.env.id:
            raise UsageError("A fit has no actors.")
        if not lock.is_held(self.path):
            path = shlex.quote(str(self.path))
            raise UsageError(f"The run is not running. To go on with it: qfleet resume {path} --actors {actors}")
        scaling.ask(self.path, actors)

    def write_config(self, config: Config) -> None:
        write_atomically(self.config_path, settings.to_toml(config).encode())

    def write_status(self, state: str, reason: str | None = None, **more: Any) -> None:
        status: dict[str, Any] = {"state": state, "reason": reason, "processes": []} | more
        write_atomically(self.status_path, json.dumps(status, indent=2).encode())


def _read_json(path: Path) -> Any:
    """None if it is missing or damaged: no such file is needed to load or resume a run."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None


def _read_table(path: Path, columns_if_empty: list[str]) -> polars.DataFrame:
    import polars

    whole_lines = path.read_bytes().rpartition(b"\n")[0] if exists(path) else b""  # a live run may be amid one
    if not whole_lines:
        return polars.DataFrame(schema=dict.fromkeys(columns_if_empty, polars.Float64))
    return polars.read_ndjson(whole_lines, infer_schema_length=None)


def check_free(path: Path) -> None:
    try:
        if exists(path) and (not path.is_dir() or any(path.iterdir())):
            raise _taken(path)
    except OSError as error:
        raise UsageError(f"Cannot use the run folder {path}: {error.strerror}.") from None


def clear_unborn(path: Path) -> None:
    """Free a folder whose making a kill or a full disk cut short."""
    with contextlib.suppress(OSError):  # which `check_free` then names
        if not (path / "config.toml").stat().st_size and not exists(path / "provenance.json"):
            for name in ("config.toml", ".config.toml.tmp"):
                (path / name).unlink(missing_ok=True)


def _taken(path: Path) -> UsageError:
    return UsageError(
        f"The run folder {path} is taken, and train never writes over one. Choose another with --run, or add --resume."
    )


def fresh_folder(env_id: str) -> Path:
    label = re.sub(r"[^\w-]+", "-", env_id.partition("#")[0].rpartition(":")[2]).strip("-")[-60:] or "run"
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


def create(path: Path | None, config: Config) -> Run:
    """Claim `path`, or a new folder under ./runs."""
    text = settings.to_toml(config)
    try:
        path = path or fresh_folder(config.env.id or "fit")
        path.mkdir(parents=True, exist_ok=True)
        (path / "config.toml").touch(exist_ok=False)  # of two racing runs, one wins
        write_atomically(path / "config.toml", text.encode())
    except FileExistsError:
        raise _taken(path or Path("runs")) from None
    except OSError as error:
        raise UsageError(f"Cannot make the run folder {path or 'under runs'}: {error.strerror}.") from None
    return Run(path)


def package_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _PACKAGES}


def record_start(run: Run, config: Config, hardware: dict[str, Any]) -> None:
    """Under the run's lock, record what is about to run. The provenance of each resume is added to the first."""
    provenance = {
        "versions": package_versions(),
        "user_code_sha256": usercode.source_hashes(config.code_names),
        "hardware": hardware,
    }
    path = run.path / "provenance.json"
    try:
        run.weights_path.parent.mkdir(exist_ok=True)
        run.stop_path.unlink(missing_ok=True)
        scaling.forget(run.path)
        if first := _read_json(path):
            provenance = first | {"resumes": [*first.get("resumes", ()), provenance]}
        write_atomically(path, json.dumps(provenance, indent=2).encode())
        run.write_config(config)
        run.write_status("running")
    except OSError as error:
        raise UsageError(f"Cannot write in the run folder {run.path}: {error.strerror}.") from None
