"""From a table of transitions, or a log of decisions, to arrays; and back."""

import fnmatch
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from qfleet.common.errors import UsageError, unknown
from qfleet.common.task import folded
from qfleet.replay_server.tables.sheet import Sheet

_LAST_ROWS = ("terminal", "truncated")


class Columns(NamedTuple):
    """The names of a table's columns, where they are not the usual ones. `obs` takes patterns such as `sensor_*`."""

    obs: Sequence[str] = ()
    action: str = "action"
    reward: str = "reward"
    episode: str | None = None
    time: str | None = None
    last_row: str | None = None


class Transitions(NamedTuple):
    observations: np.ndarray  # [rows, features]
    actions: np.ndarray  # int64 [rows], numbered from 0
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    episodes: np.ndarray  # int64 [rows], numbered from 0
    features: tuple[str, ...]
    action_values: tuple[Any, ...]
    reading: str = ""  # how the table was understood

    def to_frame(self) -> pl.DataFrame:
        now = dict(zip(self.features, self.observations.T, strict=True))
        later = {f"next_{name}": column for name, column in zip(self.features, self.next_observations.T, strict=True)}
        taken = {"action": np.array(self.action_values)[self.actions], "reward": self.rewards}
        ends = {"terminated": self.terminated, "truncated": self.truncated, "episode": self.episodes}
        return pl.DataFrame(now | taken | later | ends)


def encode(frame: pl.DataFrame, suffix: str) -> bytes:
    """As Parquet or CSV. Floats are widened first, so that both read back as the same numbers."""
    file, frame = io.BytesIO(), frame.with_columns(pl.col(pl.Float32).cast(pl.Float64))
    (frame.write_csv if suffix.lower() == ".csv" else frame.write_parquet)(file)
    return file.getvalue()


def _features(sheet: Sheet, patterns: Sequence[str]) -> list[str]:
    if not patterns:
        usual = [name for name in sheet.names if folded(name).startswith("obs_") or folded(name) == "obs"]
        if not usual:
            raise UsageError(
                f"{sheet.name} has no obs_* columns; its header has {', '.join(filter(None, sheet.names))[:300]}. "
                "Name the observations' columns with --obs."
            )
        # Numbered columns go in the order of their numbers, wherever they stand.
        numbered = all(name[4:].isdecimal() for name in usual)
        return sorted(usual, key=lambda name: int(name[4:])) if numbered else usual
    found: list[str] = []
    for pattern in patterns:
        matches = [name for name in sheet.names if fnmatch.fnmatchcase(folded(name), folded(pattern))]
        found += [pattern.strip()] if sheet.has(pattern) or not matches else matches
    return list(dict.fromkeys(found))


def _matrix(sheet: Sheet, names: Sequence[str], needed: Any = True) -> np.ndarray:
    return np.stack([sheet.numbers(name, needed) for name in names], axis=1)


def read(data: Any, columns: Columns) -> Transitions:
    if columns.last_row not in (None, *_LAST_ROWS):
        raise UsageError(unknown("--last-row", str(columns.last_row), _LAST_ROWS))
    sheet = Sheet(data)
    features = _features(sheet, columns.obs)
    if clash := {folded(columns.action), folded(columns.reward)} & set(map(folded, features)):
        raise UsageError(f"--obs takes in {clash.pop()}, which is not known before the decision.")
    episode = columns.episode or ("episode" if sheet.has("episode") else None)
    if sheet.has("done") and not sheet.has("terminated"):
        raise UsageError(f"{sheet.name} has a column done. Name it terminated, or truncated if it marks time limits.")
    if any(sheet.has(f"next_{name}") for name in features):
        if columns.last_row:
            raise UsageError(f"--last-row is for a log of decisions, but {sheet.name} has its next observations.")
        table, kind = _of_transitions(sheet, features, columns, episode), "transitions"
    else:
        table = _of_decisions(sheet, features, columns, episode)
        group = f"its {episode}" if episode else "the whole table"
        kind = f"a log, where a row's outcome is the next row of {group} in the order of {columns.time or 'the rows'}"
    unused = f" Not used: {', '.join(sheet.unused)}." if sheet.unused else ""
    return table._replace(reading=f"Read as {kind}. Observations: {', '.join(features):.300}.{unused}")


def _episodes(sheet: Sheet, name: str | None, ends: np.ndarray) -> np.ndarray:
    return sheet.labels(name) if name else np.cumsum(ends) - ends


def _optional_flags(sheet: Sheet, name: str) -> np.ndarray:
    return sheet.flags(name) if sheet.has(name) else np.zeros(len(sheet.rows), bool)


def _of_transitions(sheet: Sheet, features: list[str], columns: Columns, episode: str | None) -> Transitions:
    for name in sheet.names if not columns.obs else ():
        if folded(name).startswith("next_obs_"):
            sheet.column(name[len("next_") :])
    now, terminated, truncated = (
        _matrix(sheet, features),
        sheet.flags("terminated"),
        _optional_flags(sheet, "truncated"),
    )
    later = _matrix(sheet, [f"next_{name}" for name in features], ~terminated)
    later[terminated] = now[terminated]
    actions, values = sheet.actions(columns.action, np.ones(len(now), bool))
    rewards, episodes = sheet.numbers(columns.reward), _episodes(sheet, episode, terminated | truncated)
    return Transitions(now, actions, rewards, later, terminated, truncated, episodes, tuple(features), values)


def _of_decisions(sheet: Sheet, features: list[str], columns: Columns, episode: str | None) -> Transitions:
    """Each row's next observation is that of the next row of its episode."""
    observations = _matrix(sheet, features)
    if columns.last_row == "terminal" and not (episode or sheet.has("terminated")):
        raise UsageError("--last-row terminal needs --episode, or the whole log would be one episode with one end.")
    if not columns.last_row and not sheet.has("terminated"):
        raise UsageError(
            f"{sheet.name} has no column next_{features[0]}, so it is read as a log of decisions. Say how an episode's "
            "last row ends: --last-row terminal if nothing follows it, or --last-row truncated if only the log stops."
        )
    terminated, truncated = _optional_flags(sheet, "terminated"), _optional_flags(sheet, "truncated")
    times = sheet.times(columns.time) if columns.time else np.arange(len(sheet.rows))
    groups = sheet.labels(episode) if episode else np.zeros(len(times), np.int64)
    order = np.lexsort((times, groups))
    following, last = np.empty_like(order), np.empty(len(order), bool)
    following[order], last[order] = np.roll(order, -1), np.append(np.diff(groups[order]) != 0, True)
    if columns.time and (tied := ~last & (times == times[following])).any():
        other = sheet.rows[following[tied.argmax()]]
        advice = "" if episode else " Name the episodes' column with --episode"
        sheet.refuse(columns.time, tied, f"as row {other} does, so their order is not known.{advice}".rstrip("."))
    terminated = terminated | (last & ~truncated & (columns.last_row == "terminal"))
    last |= terminated | truncated
    kept = terminated | ~last  # a row at which only the log stops has no outcome
    if not kept.any():
        raise UsageError(f"{sheet.name} has no transitions: each episode has one row, and that is truncated.")
    actions, rewards, episodes = (
        np.zeros(len(kept), np.int64),
        sheet.numbers(columns.reward, kept),
        np.empty_like(order),
    )
    actions[kept], values = sheet.actions(columns.action, kept)
    episodes[order] = np.cumsum(last[order]) - last[order]
    later, cut = np.where(terminated[:, None], observations, observations[following]), ~terminated & ~kept[following]
    arrays = observations, actions, rewards, later, terminated, cut, episodes
    return Transitions(*(array[order[kept[order]]] for array in arrays), tuple(features), values)  # type: ignore
