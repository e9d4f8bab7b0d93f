"""The supervisor: keeps the parts going, records the run, saves it and ends it."""

import contextlib
import time
from collections import deque
from typing import Any, Protocol

from qfleet.common.config import Config
from qfleet.common.errors import RunFailed, UsageError
from qfleet.common.task import Task
from qfleet.learner.batch_update import diverged
from qfleet.learner.limiter import window_steps
from qfleet.runs.checkpoints import Checkpoints, State
from qfleet.runs.folder import Run
from qfleet.runs.logs import Logs
from qfleet.runtime.crew import Crew
from qfleet.runtime.in_process import TURNS
from qfleet.runtime.parts import LEARNER, Report
from qfleet.runtime.saving import Saver
from qfleet.runtime.signals import StopRequest
from qfleet.runtime.tally import Metrics, Tally
from qfleet.runtime.transport import Down, Transport

_LOOK_FOR_STOP_SECONDS = 0.2
_HAND_IN_SECONDS = 5.0


class View(Protocol):
    def show(self, metrics: Metrics) -> None: ...

    def warn(self, warning: str) -> None: ...


class Damage(deque[tuple[str, int]]):
    """What reading checkpoints has found, until the supervisor records it."""

    def __call__(self, message: str, lost_transitions: int) -> None:
        self.append((message, lost_transitions))


class Supervisor:
    def __init__(
        self,
        config: Config,
        task: Task,
        run: Run,
        transport: Transport,
        stop: StopRequest,
        view: View,
        began: float,
        past: tuple[Checkpoints, State | None, Damage],
    ) -> None:
        """`began` is the `time.monotonic()` at which the command did. `past` has any checkpoint to go on from."""
        self._config, self._run, self._transport, self._stop, self._view = config, run, transport, stop, view
        checkpoints, start, self._damage = past
        self._began = began - (start["seconds"] if start else 0)
        self._tally = Tally(config, task, start and start["tally"])
        self._warned_of_logs = False
        self._logs = Logs(run, start and start["logs"], self._on_log_error)
        self._saver = Saver(config, task, run, transport, self._tally, self._logs, checkpoints, start)
        self._crew = Crew(config, transport, self._tally, self._saver, self._event)
        self._closing: str | None = None  # the limit that has ended play
        self._looked_at = self._saved_at = self._recorded_at = 0.0
        self._next_save_steps = 2 * self._tally.steps
        self._mark_steps = _steps_before_the_budget_tells(config)
        self._fits: dict[tuple[int, int], dict[str, Any]] = {}
        self.metrics: Metrics = {}
        if start:
            self._event("resume", f"Going on from the checkpoint at step {start['steps']:,}.", warn=False)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _event(self, kind: str, message: str, warn: bool = True) -> None:
        self._logs.add_event(
            {"seconds": round(self._seconds, 3), "steps": self._tally.steps, "event": kind, "message": message}
        )
        if warn:
            self._view.warn(message)

    def _on_log_error(self, error: OSError) -> None:
        if not self._warned_of_logs:
            self._warned_of_logs = True
            self._view.warn(f"Lines are being left out of the run's logs: {error}")

    def run(self) -> str:
        """Train until a limit, a signal or `stop`, and return its name. The run is saved however it ends."""
        try:
            try:
                reason = self._start() or self._train()
            except Exception:
                with contextlib.suppress(RunFailed, UsageError, OSError):  # the first failure is the one to report
                    self._finish(between_steps=False)
                raise
            self._finish()
        finally:
            self._saver.cancel()
        return reason

    def _start(self) -> str | None:
        self._crew.launch()
        self._tend()
        while not self._crew.began:
            if self._asked_to_stop():
                return "stop"
            self._take(self._transport.advance())
            self._tend()
        self._stop.at_once = False
        self._tally.start(self._seconds)
        self._saved_at = self._recorded_at = self._seconds
        return None

    def _train(self) -> str:
        while not (reason := self._reason_to_end()):
            if self._seconds >= self._recorded_at + self._config.runtime.metrics_every_seconds:
                self._record()
            with contextlib.suppress(Down):
                self._save_if_due()
            self._take(self._transport.advance())
            self._tend()
        return reason

    def _tend(self) -> None:
        if self._crew.tend():
            with contextlib.suppress(OSError):
                self._run.write_status("running", processes=list(self._transport.processes.values()))
        while self._damage:
            message, lost = self._damage.popleft()
            self._tally.counters["lost_transitions"] += lost
            self._event("damage", message)
        if error := self._saver.take_error():
            self._tally.counters["failed_saves"] += 1
            self._event("failed_save", f"{self._not_saved(error)} Training goes on.")

    def _not_saved(self, error: Exception) -> str:
        steps = self._saver.saved_steps
        kept = "There is no checkpoint yet." if steps is None else f"The checkpoint at step {steps:,} is whole."
        return f"The run could not be saved: {str(error).rstrip('.')}. {kept}"

    def _asked_to_stop(self) -> bool:
        if self._seconds < self._looked_at + _LOOK_FOR_STOP_SECONDS:
            return False
        self._looked_at = self._seconds
        return self._run.stop_path.exists()

    def _reason_to_end(self) -> str | None:
        budget, tally = self._config.budget, self._tally
        if tally.learner.get("divergence"):
            return "divergence"  # which `_finish` raises
        if tally.game_limit and not (tally.game_limit == "episodes" and self._config.rounds.on):
            return tally.game_limit
        if self._stop.received:
            return self._stop.received.name
        if self._asked_to_stop():
            return "stop"
        if budget.minutes and self._seconds >= 60 * budget.minutes:
            return "minutes"
        games_played = self._config.rounds.episodes and budget.episodes and tally.played.games >= budget.episodes
        limit = "episodes" if tally.game_limit or games_played else None
        if not self._closing and (limit or (budget.steps and tally.steps >= budget.steps)):
            self._closing = limit or "steps"
            self._crew.close()
            self._tend()
        return self._closing if self._crew.whole and tally.learner.get("settled") == self._crew.epoch else None

    def _take(self, reports: list[Report]) -> None:
        reports = self._crew.take(reports)
        self._logs.add_episodes(self._tally.add(reports, self._seconds))
        for report in reports:
            if self._fits or report.facts.get("fits"):
                self._take_fits(report.facts)
            for warning in report.facts.get("warnings", ()):
                self._view.warn(warning)

    def _take_fits(self, facts: dict[str, Any]) -> None:
        """A round's fits are logged when it ends, since one that is cut short is done again."""
        self._fits |= {(fit["round"], fit["fit"]): fit for fit in facts.get("fits", ())}
        ended = [key for key in self._fits if key[0] <= facts.get("rounds", 0) or facts.get("divergence")]
        self._logs.add_fits([self._fits.pop(key) for key in ended])

    def _record(self) -> None:
        self._recorded_at = self._seconds
        self.metrics = self._tally.metrics(self._seconds, len(self._crew.up("actor")))
        if self.metrics["steps"] != self._tally.recorded_steps or not self._tally.just_resumed:
            self._logs.add_metrics(self.metrics)
            self._tally.just_resumed = False
        self._tally.recorded_steps = self.metrics["steps"]
        self._view.show(self.metrics)

    def _save_if_due(self) -> None:
        """At intervals; and each time the steps have doubled, so that even a short run keeps early weights."""
        tally, saver = self._tally, self._saver
        mark = self._mark_steps is not None and tally.steps >= self._mark_steps and not saver.marked
        doubled = tally.work.get("updates") and tally.steps >= self._next_save_steps
        due = doubled or self._seconds >= self._saved_at + self._config.checkpoint.every_seconds
        if self._closing or not (mark or (due and not saver.busy)):
            return
        holders = [*self._crew.up("replay"), *self._crew.up("learner")]  # a missing actor holds up no save
        if len(holders) <= (self._config.replay.shards or 1):
            return
        saver.wait()
        moment = saver.moment(self._crew.epoch) if self._crew.whole else None
        if mark:
            self._mark_steps = None
        if due or moment:
            state, pages = saver.capture(holders, self._seconds, moment)
            if state["learner"]:  # a learner that has just diverged gives none
                snapshot = self._transport.call([LEARNER], "snapshot")[0] if due else None
                saver.write(state, pages, snapshot, mark)
            self._saved_at, self._next_save_steps = self._seconds, 2 * tally.steps if doubled else self._next_save_steps

    def _hand_in(self) -> None:
        """Have the actors store the steps that they hold, since their games will start anew."""
        end = time.monotonic() + _HAND_IN_SECONDS
        while time.monotonic() < end:
            with contextlib.suppress(Down):
                if all(self._transport.call(self._crew.up("actor"), "hand_in")):
                    break
        self._take(self._transport.halt())

    def _finish(self, between_steps: bool = True) -> None:
        if not self._crew.began:
            return
        self._take(self._transport.halt())
        saver, snapshot, divergence = self._saver, None, None
        saver.wait()
        saver.take_error()
        moment = None
        with contextlib.suppress(RunFailed):
            moment = saver.moment(self._crew.epoch) if self._crew.whole and between_steps else None
        if not moment:
            self._hand_in()
        self._record()
        state = None
        while state is None:
            with contextlib.suppress(Down):  # and again, without the part that has just failed
                learner = self._crew.up("learner")
                captured = saver.capture([*self._crew.up("replay"), *learner], self._seconds, moment)
                snapshot, divergence = self._transport.call(learner, "finish")[0] if learner else (None, None)
                state, pages = captured
            moment = None
        for failure in self._transport.changes()[1]:
            self._event("failure", f"{failure.message}\nThe run is ending, so it keeps what that part had last saved.")
        if divergence and snapshot:
            if saver.saved_steps is None:
                saver.write(state | {"learner": None, "moment_of": None}, pages, None)
                saver.wait()
            saver.keep_weights(snapshot, self._tally.steps)
            raise diverged(self._config, divergence)
        saver.write(state, pages, snapshot)
        saver.wait()
        if error := saver.take_error():
            raise RunFailed(self._not_saved(error))


def _steps_before_the_budget_tells(config: Config) -> int | None:
    """The end of a budget of steps changes how play and updates interleave. A run in one process marks a checkpoint
    before that, so that with a larger budget it can go on as if it had never stopped."""
    if not (config.runtime.in_process and config.budget.steps) or config.rounds.on:
        return None
    ahead = window_steps(config) + config.actors.envs * (config.grant_ticks + 2 * TURNS * (config.actors.count or 1))
    steps = config.budget.steps - ahead
    return steps if steps > config.replay.min_size else 0
