"""Named sets of settings. Each is a TOML file here whose first line describes it.

A preset that suits several Q-functions has the settings for each in the file of the same name under `by_network`.
"""

import tomllib
from pathlib import Path
from typing import Any

from qfleet.common.config import LearnerConfig, RuntimeConfig
from qfleet.common.errors import UsageError, unknown
from qfleet.common.settings import Settings, flatten, read_file, to_config, to_toml

_FOLDER = Path(__file__).parent
_FILES = {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def descriptions() -> dict[str, str]:
    return {name: path.read_text().partition("\n")[0].removeprefix("# ") for name, path in _FILES.items()}


def load(name: str) -> Settings:
    if not isinstance(name, str) or name not in _FILES:
        raise UsageError(unknown("preset", str(name), _FILES))
    return {"preset": name} | read_file(_FILES[name])


def by_network(name: str) -> dict[str, Settings]:
    """Settings for each kind of Q-function. The first is the default for vector observations."""
    path = _FOLDER / "by_network" / f"{name}.toml"
    return {kind: flatten(table) for kind, table in tomllib.loads(path.read_text()).items()} if path.exists() else {}


def printed(name: str) -> str:
    """TOML that `--config` takes. It leaves out what the Q-function or a bundled task decides, and says the former."""
    settings, variants = load(name), by_network(name)
    open_keys = {key for variant in variants.values() for key in variant} | ({"learner.network"} if variants else set())
    left_out: dict[str, Any] = {"seed": True, "checkpoint": True, "env": {"id"}, "learner": {"gamma"}}
    left_out["runtime"] = {key for key in RuntimeConfig.model_fields if f"runtime.{key}" not in settings}
    for section, key, *_ in (key.split(".") for key in open_keys):
        left_out.setdefault(section, set()).add(key)
    if "rounds.steps" not in settings and "rounds.episodes" not in settings:
        left_out["rounds"] = True
    notes = [
        f"# {descriptions()[name]}",
        f"# learner.gamma is {LearnerConfig().gamma}, unless a bundled task has its own.",
    ]
    notes += [
        f"# For {kind}: {', '.join(f'{k} = {v!r}' for k, v in variant.items())}" for kind, variant in variants.items()
    ]
    return "\n".join([*notes, to_toml(to_config(settings), exclude=left_out)])
