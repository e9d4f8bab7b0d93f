"""Adds the parts' reports up into the run's metrics, and knows when a limit is reached."""

import math
from collections import deque
from statistics import fmean
from typing import Any

from qfleet.common.config import Config
from qfleet.common.task import Task
from qfleet.runtime.parts import LEARNER, Part, Report

SCORE_GAMES = 20

Metrics = dict[str, Any]


class Tally:
    def __init__(self, config: Config, task: Task) -> None:
        self._config, self._task = config, task
        self._latest: dict[Part, Report] = {}
        self._scores: deque[float] = deque(maxlen=SCORE_GAMES)
        self._totals_before: dict[str, Any] = {}
        self._recent: deque[tuple[float, float]] = deque(maxlen=10)  # seconds and progress
        self._q_change: float | None = None
        self.steps = self.episodes = 0
        self.game_limit: str | None = None  # the limit that a game reached; no later game counts

    @property
    def learner(self) -> dict[str, Any]:
        return self._latest[LEARNER].facts if LEARNER in self._latest else {}

    def add(self, reports: list[Report], seconds: float) -> list[dict[str, Any]]:
        """Take in reports. Returns a row for each game in them that counts."""
        rows = []
        for report in reports:
            if report.part.role == "actor":
                before = self._latest.get(report.part)
                others = self.steps - (before.facts["steps"] if before else 0)
                self.steps = others + report.facts["steps"]
                for game in report.facts["games"]:
                    if self.game_limit is None:
                        self._count(game.score)
                        place = {
                            "seconds": round(seconds, 3),
                            "steps": others + game.steps,
                            "actor": report.part.number,
                        }
                        rows.append(place | {"score": game.score, "length": game.length, "truncated": game.truncated})
            if report.facts.get("fits"):
                self._q_change = report.facts["fits"][-1]["q_change"]
            self._latest[report.part] = report
        return rows

    def _count(self, score: float) -> None:
        self._scores.append(score)
        self.episodes += 1
        budget = self._config.budget
        if (
            budget.target_score is not None
            and self.episodes >= SCORE_GAMES
            and fmean(self._scores) >= budget.target_score
        ):
            self.game_limit = "target_score"
        elif self.episodes == budget.episodes:
            self.game_limit = "episodes"

    def _of(self, role: str) -> list[Report]:
        return [report for part, report in self._latest.items() if part.role == role]

    def start(self, seconds: float) -> None:
        """The parts are up: rates count from now."""
        self._totals_before = self._totals(seconds)
        self._recent.append((seconds, self._progress(seconds)))

    def _totals(self, seconds: float) -> dict[str, float]:
        return {
            "seconds": seconds,
            "steps": self.steps,
            "updates": self.learner.get("updates", 0),
            "loss": self.learner.get("loss_sum") or 0.0,
            "q": self.learner.get("q_sum") or 0.0,
            "actor": sum(report.busy_seconds for report in self._of("actor")) / (self._config.actors.count or 1),
            "learner": sum(report.busy_seconds for report in self._of("learner")),
        }

    def _progress(self, seconds: float) -> float:
        budget = self._config.budget
        used = ((self.steps, budget.steps), (self.episodes, budget.episodes), (seconds / 60, budget.minutes))
        return min(1.0, max((done / limit for done, limit in used if limit), default=0.0))

    def metrics(self, seconds: float) -> Metrics:
        """The run so far. Rates, waits, loss and Q cover the time since the last call."""
        totals, progress = self._totals(seconds), self._progress(seconds)
        gain = {name: total - self._totals_before[name] for name, total in totals.items()}
        self._totals_before, elapsed = totals, max(gain["seconds"], 1e-9)
        self._recent.append((seconds, progress))
        then, progress_then = self._recent[0]
        actors, shards = ([report.facts for report in self._of(role)] for role in ("actor", "replay"))
        updates, trained = totals["updates"], gain["updates"]
        level = "temperature" if self._config.exploration.rule == "boltzmann" else "epsilon"
        metrics = {
            "seconds": round(seconds, 3),
            "steps": self.steps,
            "frames": self.steps * self._task.frames_per_step,
            "updates": updates,
            "samples": self.learner.get("samples", 0),
            "episodes": self.episodes,
            "score": fmean(self._scores) if self._scores else None,
            "replay_size": sum(shard["size"] for shard in shards),
            "replay_bytes": sum(shard["bytes"] for shard in shards),
            "actors": self._config.actors.count,
            "steps_per_second": round(gain["steps"] / elapsed, 1),
            "updates_per_second": round(trained / elapsed, 1),
            "loss": gain["loss"] / trained if trained and self.learner["loss_sum"] is not None else None,
            "q": gain["q"] / trained if trained and self.learner["q_sum"] is not None else None,
            "epsilon": None,
            level: fmean(actor["level"] for actor in actors) if actors else None,
            "weight_lag_updates": max(0, updates - min((a["weights_version"] for a in actors), default=updates)),
            "actor_wait": round(max(0.0, 1 - gain["actor"] / elapsed), 3),
            "learner_wait": round(max(0.0, 1 - gain["learner"] / elapsed), 3),
            "dropped_priority_updates": sum(shard["dropped_updates"] for shard in shards),
            "progress": round(progress, 6),
            "seconds_left": None,
        }
        if self._config.rounds.on:
            metrics |= {"rounds": self.learner.get("rounds", 0), "q_change": self._q_change}
        if progress > progress_then:
            metrics["seconds_left"] = math.ceil((1 - progress) * (seconds - then) / (progress - progress_then))
        return metrics
