"""Keeps every part up: starts it, gives it its saved state, joins it to the others, and replaces it when it fails."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from qfleet.common.config import Config
from qfleet.common.errors import RunFailed
from qfleet.common.messages import Counts, Epoch
from qfleet.runtime.parts import LEARNER, Part, Report, parts_of
from qfleet.runtime.saving import Saver
from qfleet.runtime.tally import Tally
from qfleet.runtime.transport import Down, Failure, Transport

_MOST_RESTARTS_AFTER_EXCEPTIONS = 2
# The life after which a part's earlier failures are forgotten, by whether it raised.
_HEALTHY_SECONDS = {False: 10.0, True: 600.0}


@dataclass
class _Record:
    """One part's failures in a row."""

    failures: int = 0
    exceptions: int = 0
    up_since: float = math.inf
    last_report: float = 0.0
    saves_when_up: int = 0


class Crew:
    """Each change of the parts begins an epoch, in which credit is counted afresh from what the actors have played.

    So whatever a failed part held is written off, and nothing waits for it.
    """

    def __init__(
        self, config: Config, transport: Transport, tally: Tally, saver: Saver, on_event: Callable[[str, str], None]
    ) -> None:
        self._config, self._transport, self._tally, self._saver = config, transport, tally, saver
        self._on_event = on_event
        self._records = {part: _Record() for part in parts_of(config)}
        self._waiting: list[Part] = []  # started, but without their state
        self._up: set[Part] = set()
        self._stale, self._closing = True, False
        self.epoch = 0
        self.began = False  # whether every part has been up together

    @property
    def whole(self) -> bool:
        return len(self._up) == len(self._records) and not self._stale

    def up(self, role: str) -> list[Part]:
        return [
            part
            for part in self._records
            if part.role == role and part in self._up and part in self._transport.processes
        ]

    def launch(self) -> None:
        for part in self._records:
            self._transport.launch(part, self._tally.counters["resumes"] + self._tally.counters["restarts"])

    def close(self) -> None:
        """End play. The learner is settled once it has learnt from every step."""
        self._closing = self._stale = True

    def take(self, reports: list[Report]) -> list[Report]:
        """The reports of the parts that are up."""
        reports, now = [report for report in reports if report.part in self._up], time.monotonic()
        for report in reports:
            self._records[report.part].last_report = now
            self._stale |= report.facts.get("cut_off") == self.epoch
        return reports

    def tend(self) -> bool:
        """Returns whether the parts changed. Raises RunFailed if one keeps failing."""
        started, failures = self._transport.changes()
        self._waiting += started
        for failure in failures:
            self._replace(failure)
        with contextlib.suppress(Down):  # the next call hears of it
            for part in [part for part in self._waiting if part.role == "actor" or not self._saver.busy]:
                self._waiting.remove(part)
                self._restore(part)
            if self._stale and self._can_work():
                self._begin_epoch()
        return bool(started or failures)

    def _replace(self, failure: Failure) -> None:
        part, record, limit = failure.part, self._records[failure.part], self._config.runtime.max_restarts
        self._up.discard(part)
        self._waiting, self._stale = [other for other in self._waiting if other != part], True
        self._tally.write_off(part)
        # A learner that never lives to a checkpoint does the same work again and again.
        life = (
            record.last_report - record.up_since if part != LEARNER or self._saver.saves > record.saves_when_up else 0
        )
        record.failures = 1 + record.failures * (life < _HEALTHY_SECONDS[False])
        record.exceptions = failure.raised + record.exceptions * (life < _HEALTHY_SECONDS[True])
        record.up_since = math.inf
        if record.failures > limit or record.exceptions > min(limit, _MOST_RESTARTS_AFTER_EXCEPTIONS):
            self._on_event("gave_up", f"{part} keeps failing, so the run ends.")
            times = max(record.failures, record.exceptions)
            raise RunFailed(failure.message + f"\nIt has failed {times} times in a row." * (times > 1))
        self._tally.counters["restarts"] += 1
        self._on_event("restart", f"{failure.message}\nStarting {part} again.")
        self._transport.launch(part, self._tally.counters["resumes"] + self._tally.counters["restarts"])

    def _restore(self, part: Part) -> None:
        self._saver.restore(part)
        self._up.add(part)
        self._stale = True
        self._records[part].up_since, self._records[part].saves_when_up = time.monotonic(), self._saver.saves

    def _can_work(self) -> bool:
        if not self.began:
            return len(self._up) == len(self._records)
        needed = (self._config.replay.shards or 1) if self._config.rounds.on else 1  # a round is fitted to all the data
        return len(self.up("replay")) >= needed and LEARNER in self._up

    def _begin_epoch(self) -> None:
        self.epoch += 1
        shards, actors = {part.number: self._transport.port(part) for part in self.up("replay")}, self.up("actor")
        if len(shards) + len(actors) + 1 < len(self._up):
            raise Down("A part has just failed.")
        joined = self._transport.call(actors, "join", self.epoch, shards, self._closing)
        played = sum((own for own, _ in joined), self._tally.of_past_actors)
        sent = sum((own for _, own in joined), self._tally.of_past_actors)
        epoch = Epoch(self.epoch, Counts(*played), Counts(*sent), self._closing)
        self._transport.call([LEARNER], "join", epoch, shards, self._tally.work)
        if not self.began:
            self.epoch = self._saver.return_to_moment() or self.epoch
        for part in self._up:
            self._transport.admit(part)
        self._stale, self.began = False, True
