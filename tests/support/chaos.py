"""Kills and freezes the parts of a real run at random moments, and checks what it has stored at the end."""

import contextlib
import itertools
import os
import signal
import time

import numpy as np
import psutil
import scripted
from helpers import scripted_steps, start_cli, stored_chunks, wait_for

import qfleet
from qfleet.learner.limiter import window_steps
from qfleet.runs.files import Damaged

TIMEOUT_SECONDS = 5
ROLES = ("actor", "replay", "learner", "supervisor")
SETTINGS = {
    **{"env.kwargs.lengths": [7, 40, 90], "env.kwargs.sleep": 0.001, "actors.envs": 4},
    **{"replay.capacity": "5M", "replay.min_size": 200, "replay.ratio": 2, "replay.priority_exponent": 0.5},
    **{"learner.network": "scripted:Constant", "learner.batch_size": 16, "learner.device": "cpu"},
    **{"checkpoint.every_seconds": 1, "runtime.metrics_every_seconds": 0.2, "runtime.dashboard": False},
    **{"runtime.timeout_seconds": TIMEOUT_SECONDS, "runtime.max_restarts": 100},
}


def processes_in(folder):
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != "zombie" and p.pid != os.getpid()]


class Victim:
    def __init__(self, folder, rng):
        self.folder, self.rng, self.known, self.once_saved = folder, rng, {}, set()
        self.log = (folder / "stderr.txt").open("a")
        flags = [
            word
            for key, value in (SETTINGS | {"env.kwargs.log": folder}).items()
            for word in ("--set", f"{key}={value}")
        ]
        self.start(
            "train",
            "scripted:Scripted",
            "--preset",
            "control",
            "--run",
            "run",
            "--actors",
            2,
            "--shards",
            2,
            "--minutes",
            600,
            *flags,
        )
        wait_for((folder / "run" / "status.json").exists)
        self.run, self.struck = qfleet.Run(folder / "run"), set()

    def start(self, *arguments):
        self.process = start_cli(*arguments, cwd=self.folder, stdout=self.log, stderr=self.log)

    def parts(self):
        assert self.process.poll() is None, (self.folder / "stderr.txt").read_text()
        return [part for part in self.run.status["processes"] if part["pid"] not in self.struck]

    def wait_until_whole_and_updating(self):
        wait_for(lambda: len(self.parts()) == 5)
        before = self.run.last_metrics.get("updates", 0)
        wait_for(lambda: self.parts() and self.run.last_metrics.get("updates", 0) > before)

    def note_checkpoint(self):
        with contextlib.suppress(Damaged, qfleet.UsageError):  # it was pruned meanwhile
            self.known = stored_chunks(self.run, self.known)
            self.once_saved.update(*self.known.values())

    def strike(self, role, how):
        """Returns whether there was such a part."""
        number = signal.SIGKILL if how == "kill" else signal.SIGSTOP
        if role == "supervisor":
            self.struck |= {part["pid"] for part in self.parts()} if how == "kill" else set()
            self.process.send_signal(number)
            if how == "kill":
                self.process.wait()
                assert self.run.status["state"] == "failed"
                wait_for(lambda: not processes_in(self.folder), 20)
                self.note_checkpoint()
                self.start("resume", "run")
            else:
                time.sleep(self.rng.uniform(0, 1.5 * TIMEOUT_SECONDS))
                self.process.send_signal(signal.SIGCONT)
            return True
        pids = [part["pid"] for part in self.parts() if part["role"] == role]
        if pids:
            self.struck.add(pid := pids[self.rng.integers(len(pids))])
            os.kill(pid, number)
        return bool(pids)

    def check(self):
        assert self.run.stop() and self.process.wait(30) == 0
        assert processes_in(self.folder) == []
        chunks = list(itertools.chain(*stored_chunks(self.run).values()))
        assert self.once_saved and self.once_saved <= set(chunks), "a saved chunk was lost"
        steps = scripted_steps(chunks)
        assert len({place for place, _ in steps}) == len(steps), "a transition is stored twice"
        played = {(tuple(row["place"]), row["action"]) for row in scripted.read(self.folder, "steps")}
        assert set(steps) <= played, "a transition was invented"
        last, config = self.run.last_metrics, self.run.config
        unpaid = last["steps"] - config.replay.min_size - last["samples"] / config.replay.ratio
        assert abs(unpaid) <= window_steps(config) + config.grant_ticks * config.actors.envs, "the ratio slipped"
        assert self.run.metrics["steps"].is_sorted() and self.run.metrics["updates"].is_sorted()


def survive(folder, strikes, seed, first=()):
    """Strike `first`, and then at random; sometimes several parts at once, and sometimes during a recovery.

    Returns the strikes that were made together, and the seconds until every part was back and updating.
    """
    rng, made, recoveries, planned = np.random.default_rng(seed), [], [], list(first)
    victim = Victim(folder, rng)
    try:
        victim.wait_until_whole_and_updating()
        while len(made) < strikes:
            time.sleep(rng.uniform(0, 1.5))
            victim.note_checkpoint()
            roles = rng.choice(ROLES, min(rng.choice([1, 1, 2, 3]), strikes - len(made)), p=[0.32, 0.3, 0.28, 0.1])
            scripted_round = bool(planned)
            wanted = (
                planned.pop(0)
                if planned
                else [(str(role), str(rng.choice(["kill"] * 3 + ["freeze"]))) for role in roles]
            )
            together = [strike for strike in wanted if victim.strike(*strike)]
            made, began = made + together, time.monotonic()
            if scripted_round or len(made) >= strikes or rng.random() < 0.75:
                victim.wait_until_whole_and_updating()
                recoveries.append((together, seconds := time.monotonic() - began))
                print(len(made), together, f"{seconds:.1f} s", flush=True)
        victim.check()
        return [(together, seconds) for together, seconds in recoveries if together]
    finally:
        for process in processes_in(folder):
            process.kill()
        victim.log.close()
