"""Settings as users write them (TOML files, KEY=VALUE, dicts), flattened to dotted keys and checked."""

import numbers
import os
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from pydantic import ValidationError

from qfleet.common import usercode
from qfleet.common.config import WITH_LATE_VALUES, Config, Section, parse_count
from qfleet.common.errors import UsageError, unknown

Settings = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any] | Config | None

_SECTIONS = {name: field.default for name, field in Config.model_fields.items() if isinstance(field.default, Section)}
KEYS = ["preset", "seed"] + [f"{name}.{key}" for name, part in _SECTIONS.items() for key in type(part).model_fields]
# The keys, and the beginnings of keys, that say where and how a run goes and not what it learns.
LOGISTICS = (
    *("actors.count", "actors.cpus", "replay.shards", "checkpoint.", "runtime."),
    *("learner.device", "learner.gpus", "learner.threads", "learner.precision", "learner.cuda_graph"),
)
_FREE_TABLES = ("env.kwargs", "learner.network_kwargs")
_SCHEDULED = tuple(f"learner.{name}" for name in ("gamma", *WITH_LATE_VALUES))
_CODE_KEYS = ("env.id", "env.wrappers", "learner.network", "learner.loss")


def flatten(settings: Mapping[str, Any], prefix: str = "", without: Container[str] = ()) -> Settings:
    """Nested or dotted settings as dotted keys with plain values. None counts as not given."""
    flat: Settings = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key.startswith(tuple(f"{table}." for table in _FREE_TABLES)):
            flat[key] = _plain(key, value)
        elif isinstance(value, Mapping) and (key not in KEYS or key in _FREE_TABLES):
            flat |= flatten(value, f"{key}.", without)
        elif key in without:
            continue
        elif key not in KEYS:
            same_name = [known for known in KEYS if key.split(".")[-1] in _short_names(known)]
            raise UsageError(unknown("setting", key, same_name or KEYS))
        elif value is not None:
            flat[key] = _plain(key, value)
    return flat


def _short_names(key: str) -> tuple[str, str]:
    """What people type for "learner.learning_rate": "learning_rate" and "lr"."""
    name = key.split(".")[-1]
    return name, "".join(word[0] for word in name.split("_"))


def _plain(key: str, value: Any) -> Any:
    """The value as TOML would give it back, so that config.toml repeats the run."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, str | int | float):
        return value
    if callable(value) and key in _CODE_KEYS:
        return usercode.name_of(value)
    if hasattr(value, "fit") and key == "learner.network":
        raise UsageError("Name a regressor's class, and give its arguments as learner.network_kwargs.")
    raise UsageError(
        f"{key} cannot be {value!r}: settings hold text, numbers, booleans, lists and tables. "
        "Pass anything else inside a factory function."
    )


def read_file(path: Path, without: Container[str] = ()) -> Settings:
    try:
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")), without=without)
    except UnicodeDecodeError:
        raise UsageError(f"Cannot read {path}: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'Cannot read {path}: {error}. In TOML, words and counts like "50k" need quotes.') from None
    except (OSError, UsageError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def read_any(source: Source) -> Settings:
    source = source.model_dump() if isinstance(source, Config) else source
    return flatten(source or {}) if isinstance(source, Mapping | None) else read_file(Path(source).expanduser())


def without_schedules(earlier: Settings, later: Container[str]) -> Settings:
    """A setting that is among the `later` keys holds throughout, whatever start or late value `earlier` has for it."""
    scheduled = {key + when for key in _SCHEDULED if key in later for when in ("_start", "_late")}
    return {key: value for key, value in earlier.items() if key not in scheduled}


def parse_assignment(text: str) -> Settings:
    """KEY=VALUE, where the value is TOML, True or False, or else bare text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise UsageError(f"--set takes KEY=VALUE, not {text!r}.")
    literal = value.lower() if value.lower() in ("true", "false") else value
    try:
        return flatten({key: tomllib.loads(f"value = {literal}")["value"]})
    except tomllib.TOMLDecodeError:
        try:
            return flatten({key: float(value)})  # such as .5, which TOML does not allow
        except ValueError:
            return flatten({key: value})


def to_config(settings: Settings) -> Config:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, name = key.split(".", 2)
        table = nested
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise UsageError(f"{'.'.join(parents)} should be a table.")
        table[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    key = ".".join(map(str, problem["loc"]))
    return f"{reason}." if key in _SECTIONS else f"{key} = {problem['input']!r}: {reason}."


def checked_count(name: str, value: Any, least: int = 1) -> int:
    """A count that is an argument and not a setting."""
    try:
        count = parse_count(value)
    except ValueError as error:
        raise UsageError(f"{name} = {value!r}: {error}.") from None
    if count < least:
        raise UsageError(f"{name} = {value!r}: should be at least {least}.")
    return count


def checked_share(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} = {value!r}: should be from 0 to 1.")
    return float(value)


def to_toml(config: Config, exclude: Any = None) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude=exclude))
