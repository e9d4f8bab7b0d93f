"""The transport in which every part is a Ray actor."""

import concurrent.futures
import contextlib
import math
import os
import shlex
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import ray

from qfleet.common.config import Config
from qfleet.common.errors import RunFailed, UsageError
from qfleet.common.hardware import usable_cores
from qfleet.common.task import Task
from qfleet.runtime.local_ray import Environment, local_ray
from qfleet.runtime.parts import LEARNER, Part, Report, parts_of
from qfleet.runtime.ray_parts import CLASSES, RayPort, RayReply, UsersContext
from qfleet.runtime.transport import frozen

_SHIFT_SECONDS = 0.2  # a part always has its next shift queued, so it never waits for the supervisor
_SHARD_REPORT_SECONDS = 0.5
_WAIT_SECONDS = 0.1
_HALT_SECONDS = 5.0
_START_SECONDS_PER_PART = 10.0  # on one core


def _dashboard_line(url: str) -> str:
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
        return f"http://{url}"
    beside_python = Path(sys.executable).with_name("ray")
    command = shlex.quote(str(beside_python)) if beside_python.exists() else "ray"
    return f"http://{url} (sign in with the token that `{command} get-auth-token` prints)"


class OnRay:
    """Uses the Ray that the caller is connected to, and leaves it running; otherwise starts one of its own."""

    def __init__(self, config: Config, task: Task, object_store_bytes: int, gpus: float, visible_gpus: int) -> None:
        self._config, self._task = config, task
        self._object_store_bytes, self._gpus, self._visible_gpus = object_store_bytes, gpus, visible_gpus
        self._users = UsersContext.capture(config)
        self._parts = parts_of(config)
        self._handles: dict[Part, Any] = {}
        self._shifts: dict[Part, deque[RayReply]] = {part: deque() for part in self._parts}
        self._silent_seconds = dict.fromkeys(self._parts, 0.0)
        self._reports: list[Report] = []
        self._halted = False
        self._failed: set[Part] = set()
        self._shards_asked_at = 0.0
        self.dashboard: str | None = None
        self.processes: list[dict[str, Any]] = []
        if gpus and ray.is_initialized():
            self._check_gpus()

    def _check_gpus(self) -> None:
        for _ in range(round(_HALT_SECONDS / _WAIT_SECONDS)):
            free = ray.available_resources().get("GPU", 0)
            if free >= self._gpus:
                return
            if ray.cluster_resources().get("GPU", 0) < self._gpus:
                break
            time.sleep(_WAIT_SECONDS)  # a run that has just ended may still be counted
        raise UsageError(f"The run needs {self._gpus:g} GPU, and Ray has {free:g} free.")

    def _requests(self) -> dict[Part, dict[str, float]]:
        """Each part's resources. Parts that want more cores than are free share them."""
        wanted = {"actor": self._config.actors.cpus, "learner": self._config.learner.threads or 1, "replay": 0.1}
        share = min(1.0, ray.available_resources().get("CPU", 0) / sum(wanted[part.role] for part in self._parts))
        requests = {}
        for part in self._parts:
            cpus = wanted[part.role] * share
            cpus = math.floor(cpus) if cpus >= 1 else math.floor(cpus * 1e4) / 1e4  # what Ray can count
            requests[part] = {"num_cpus": cpus, "num_gpus": self._gpus if part == LEARNER else 0}
        return requests

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            environment: Environment = {}
            if not ray.is_initialized():
                local = local_ray(self._object_store_bytes, self._visible_gpus, self._config.runtime.dashboard)
                url, environment = stack.enter_context(local)
                self.dashboard = _dashboard_line(url) if url else None
            stack.callback(self._end_parts)
            self._start_parts(self._users._replace(environment=environment))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start_parts(self, users: UsersContext) -> None:
        namespace = f"qfleet-{uuid.uuid4().hex}"  # so that runs on one cluster can all use the plain names
        for part, resources in self._requests().items():
            remote: Any = ray.remote(CLASSES[part.role])
            self._handles[part] = remote.options(name=str(part), namespace=namespace, **resources).remote(part)
        shards = [RayPort(part, handle) for part, handle in self._handles.items() if part.role == "replay"]
        replies = {
            part: RayReply(part, handle.start.remote(self._config, self._task, shards, users))
            for part, handle in self._handles.items()
        }
        grace = _START_SECONDS_PER_PART * math.ceil(len(self._parts) / usable_cores())
        limit = self._config.runtime.timeout_seconds + grace
        for part, reply in replies.items():
            self.processes.append(self._await(part, reply, limit, lambda reply: self._wait([reply])))

    def _end_parts(self) -> None:
        """Let the environments close, briefly, and then kill every part."""
        try:
            if self._halted:
                healthy = [part for part in self._parts if part.role == "actor" and part not in self._failed]
                closing = [RayPort(part, self._handles[part]).call("close").future for part in healthy]
                concurrent.futures.wait(closing, _HALT_SECONDS)
        finally:
            for handle in self._handles.values():
                ray.kill(handle)

    @staticmethod
    def _wait(replies: list[RayReply]) -> float:
        """Wait a moment for any reply. Returns the seconds that count, which leave out any time spent suspended."""
        began = time.monotonic()
        concurrent.futures.wait([reply.future for reply in replies], _WAIT_SECONDS, "FIRST_COMPLETED")
        return min(time.monotonic() - began, 5 * _WAIT_SECONDS)

    @staticmethod
    def _await(part: Part, reply: RayReply, limit_seconds: float, wait: Callable[[RayReply], float]) -> Any:
        waited = 0.0
        while not reply.done():
            waited += wait(reply)
            if waited > limit_seconds:
                raise frozen(part, limit_seconds)
        return reply.result()

    def _give_shifts(self) -> None:
        ask_shards = time.monotonic() > self._shards_asked_at + _SHARD_REPORT_SECONDS
        if ask_shards:
            self._shards_asked_at = time.monotonic()
        for part, shifts in self._shifts.items():
            queued, seconds = (int(ask_shards), 0.0) if part.role == "replay" else (2, _SHIFT_SECONDS)
            while len(shifts) < queued:
                shifts.append(RayReply(part, self._handles[part].work.remote(seconds)))

    def _pump(self, *others: RayReply) -> float:
        """Keep the parts at work, and collect their reports. Returns the seconds spent waiting."""
        if not self._halted:
            self._give_shifts()
        waited = self._wait([*others, *(shifts[0] for shifts in self._shifts.values() if shifts)])
        limit = _HALT_SECONDS if self._halted else self._config.runtime.timeout_seconds
        for part, shifts in self._shifts.items():
            try:
                self._silent_seconds[part] += waited if shifts else 0
                while shifts and shifts[0].done():
                    self._reports.append(shifts.popleft().result())
                    self._silent_seconds[part] = 0
                if shifts and self._silent_seconds[part] > limit:
                    raise frozen(part, limit)
            except (RunFailed, UsageError):
                shifts.clear()
                self._failed.add(part)
                if not self._halted:
                    raise
        return waited

    def advance(self) -> list[Report]:
        self._pump()
        reports, self._reports = self._reports, []
        return reports

    def call(self, part: Part, method: str, *args: Any) -> Any:
        reply = RayPort(part, self._handles[part]).call(method, *args)
        given_up = self._silent_seconds[part] > self._config.runtime.timeout_seconds
        limit = _WAIT_SECONDS if given_up else self._config.runtime.timeout_seconds
        return self._await(part, reply, limit, self._pump)

    def halt(self) -> list[Report]:
        self._halted = True
        while any(self._shifts.values()):
            self._pump()
        self._shifts |= {
            part: deque([RayReply(part, handle.work.remote(0))])
            for part, handle in self._handles.items()
            if part.role == "replay" and part not in self._failed
        }
        while any(self._shifts.values()):
            self._pump()
        reports, self._reports = self._reports, []
        return reports
