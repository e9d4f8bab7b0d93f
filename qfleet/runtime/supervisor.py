"""The supervisor: keeps the parts going, records the run, saves its weights and ends it."""

import contextlib
import time
from collections.abc import Callable

from qfleet.common.config import Config
from qfleet.common.errors import RunFailed
from qfleet.common.messages import Arrays
from qfleet.common.task import Task
from qfleet.learner.batch_update import diverged
from qfleet.runs import weights
from qfleet.runs.folder import Run
from qfleet.runs.logs import Logs
from qfleet.runtime.parts import LEARNER, Report, parts_of
from qfleet.runtime.signals import StopRequest
from qfleet.runtime.tally import Metrics, Tally
from qfleet.runtime.transport import Transport


class Supervisor:
    def __init__(
        self,
        config: Config,
        task: Task,
        run: Run,
        transport: Transport,
        stop: StopRequest,
        on_metrics: Callable[[Metrics], None],
        on_warning: Callable[[str], None],
        began: float,
    ) -> None:
        """`transport` has started its parts. `began` is the `time.monotonic()` from which the run's seconds count."""
        self._config, self._task, self._run, self._transport = config, task, run, transport
        self._stop, self._on_metrics, self._on_warning, self._began = stop, on_metrics, on_warning, began
        self._tally = Tally(config, task)
        self._logs = Logs(run)
        self._draining: str | None = None  # the limit that has ended play
        self.metrics: Metrics = {}

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def run(self) -> str:
        """Train until a limit or a signal, and return its name. The weights are saved however the run ends."""
        with contextlib.closing(self._logs):
            try:
                reason = self._train()
            except Exception:
                with contextlib.suppress(RunFailed, OSError):  # the first failure is the one to report
                    self._finish()
                raise
            self._finish()
        return reason

    def _train(self) -> str:
        self._stop.at_once = False
        self._tally.start(self._seconds)
        recorded_at = saved_at = self._seconds
        while True:
            self._take(self._transport.advance())
            if reason := self._reason_to_end():
                return reason
            if self._seconds >= recorded_at + self._config.runtime.metrics_every_seconds:
                recorded_at = self._seconds
                self._record()
            if self._seconds >= saved_at + self._config.checkpoint.every_seconds:
                self._save(*self._transport.call(LEARNER, "snapshot"))
                saved_at = self._seconds

    def _reason_to_end(self) -> str | None:
        budget, tally = self._config.budget, self._tally
        if tally.learner.get("divergence"):
            return "divergence"  # which `_finish` raises
        if tally.game_limit and not (tally.game_limit == "episodes" and self._config.rounds.on):
            return tally.game_limit
        if self._stop.received:
            return self._stop.received.name
        if budget.minutes and self._seconds >= 60 * budget.minutes:
            return "minutes"
        if not self._draining and (tally.game_limit or (budget.steps and tally.steps >= budget.steps)):
            # The run ends once every step is stored and learnt from.
            self._draining = tally.game_limit or "steps"
            actors = [part for part in parts_of(self._config) if part.role == "actor"]
            self._transport.call(LEARNER, "expect", sum(self._transport.call(actor, "retire") for actor in actors))
        return self._draining if tally.learner.get("settled") else None

    def _take(self, reports: list[Report]) -> None:
        self._logs.add_episodes(self._tally.add(reports, self._seconds))
        for report in reports:
            self._logs.add_fits(report.facts.get("fits", ()))
            for warning in report.facts.get("warnings", ()):
                self._on_warning(warning)

    def _record(self) -> None:
        self.metrics = self._tally.metrics(self._seconds)
        self._logs.add_metrics(self.metrics)
        self._on_metrics(self.metrics)

    def _save(self, arrays: Arrays, updates: int) -> None:
        weights.save(self._run.weights_path, weights.Weights(arrays, self._task, self._tally.steps, updates))

    def _finish(self) -> None:
        reports = self._transport.halt()
        episodes = self._tally.add(reports, self._seconds)
        try:
            snapshot, divergence = self._transport.call(LEARNER, "finish")
            self._save(*snapshot)
        finally:
            self._logs.add_episodes(episodes)
            self._record()
        if divergence:
            raise diverged(self._config, divergence)
