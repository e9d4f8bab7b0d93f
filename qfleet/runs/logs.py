"""Appends to a run's metrics.jsonl, episodes.jsonl, fits.jsonl and tensorboard/."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from qfleet.runs.folder import Run


def _append(file: TextIO, rows: Iterable[dict[str, Any]]) -> None:
    file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)
    file.flush()


class Logs:
    def __init__(self, run: Run) -> None:
        self._metrics, self._episodes = run.metrics_path.open("a"), run.episodes_path.open("a")
        self._fits_path = run.fits_path
        events = run.path / "tensorboard" / f"events.out.tfevents.{int(time.time())}.qfleet"
        events.parent.mkdir(exist_ok=True)
        self._events = RecordWriter(events.open("ab"))
        self._add_event(file_version="brain.Event:2")

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        _append(self._metrics, [metrics])
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items() if value is not None]
        self._add_event(step=metrics["steps"], summary=Summary(value=values))

    def add_episodes(self, episodes: list[dict[str, Any]]) -> None:
        if episodes:
            _append(self._episodes, episodes)

    def add_fits(self, fits: Sequence[dict[str, Any]]) -> None:
        if fits:
            with self._fits_path.open("a") as file:
                _append(file, fits)

    def close(self) -> None:
        for file in (self._metrics, self._episodes, self._events):
            file.close()
