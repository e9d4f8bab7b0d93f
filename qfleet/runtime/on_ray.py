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
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError

from qfleet.common.config import Config
from qfleet.common.errors import RunFailed, UsageError
from qfleet.common.hardware import usable_cores
from qfleet.common.task import Task
from qfleet.runtime.local_ray import Environment, local_ray
from qfleet.runtime.parts import LEARNER, Part, Report, parts_of
from qfleet.runtime.ray_parts import CLASSES, RayPort, UsersContext
from qfleet.runtime.transport import Down, Failure, Frozen

_SHIFT_SECONDS = 0.2  # a part always has its next shift queued, so it never waits for the supervisor
_SHARD_REPORT_SECONDS = 0.5
_WAIT_SECONDS = 0.1
_HALT_SECONDS = 5.0
_FETCH_PAUSE_SECONDS = 0.02  # lets the object store free the last answer
_START_SECONDS_PER_PART = 10.0  # on one core
_NEVER: Future[None] = Future()  # so that a wait with nothing else to wait for still pauses


def _dashboard_line(url: str) -> str:
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":
        return f"http://{url}"
    beside_python = Path(sys.executable).with_name("ray")
    command = shlex.quote(str(beside_python)) if beside_python.exists() else "ray"
    return f"http://{url} (sign in with the token that `{command} get-auth-token` prints)"


@dataclass
class _Member:
    handle: Any
    calls: deque[Future[Any]]  # its start, and later its shifts
    admitted: bool = False
    silent_seconds: float = 0.0


class OnRay:
    """Uses the Ray that the caller is connected to, and leaves it running; otherwise starts one of its own."""

    def __init__(self, config: Config, task: Task, object_store_bytes: int, gpus: float, visible_gpus: int) -> None:
        self._config, self._task = config, task
        self._object_store_bytes, self._gpus, self._visible_gpus = object_store_bytes, gpus, visible_gpus
        self._users = UsersContext.capture(config)
        self._parts, self._timeout_seconds = parts_of(config), config.runtime.timeout_seconds
        self._members: dict[Part, _Member] = {}
        self._reports: list[Report] = []
        self._started: list[Part] = []
        self._failures: list[Failure] = []
        self._halted = False
        self._shards_asked_at = 0.0
        self.dashboard: str | None = None
        self.processes: dict[Part, dict[str, Any]] = {}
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
            self._users, self._resources = self._users._replace(environment=environment), self._requests()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def launch(self, part: Part, incarnation: int) -> None:
        remote: Any = ray.remote(CLASSES[part.role])
        namespace = f"qfleet-{uuid.uuid4().hex}"  # so that every run and incarnation can use the plain name
        handle = remote.options(name=str(part), namespace=namespace, **self._resources[part]).remote(part)
        start = handle.start.remote(self._config, self._task, incarnation, self._users)
        self._members[part] = _Member(handle, deque([start.future()]))

    def changes(self) -> tuple[list[Part], list[Failure]]:
        found, self._started, self._failures = (self._started, self._failures), [], []
        return found

    def admit(self, part: Part) -> None:
        if part in self._members:
            self._members[part].admitted = True

    def port(self, part: Part) -> RayPort:
        return RayPort(self._members[part].handle, self._timeout_seconds)

    def _end_parts(self) -> None:
        """Let the environments close, briefly, and then kill every part."""
        try:
            if self._halted:
                actors = [self._members[part].handle for part in self.processes if part.role == "actor"]
                concurrent.futures.wait([actor.call.remote("close").future() for actor in actors], _HALT_SECONDS)
        finally:
            for member in self._members.values():
                ray.kill(member.handle)

    def _fail(self, part: Part, error: Exception) -> None:
        """A user's mistake ends the run, since a new part would make it again."""
        ray.kill(self._members.pop(part).handle)
        self.processes.pop(part, None)
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, UsageError) and not self._halted:
            raise cause from None
        message = str(cause) if isinstance(cause, RunFailed | UsageError) else f"{part} died: {error}"
        self._failures.append(Failure(part, message, raised=isinstance(error, RayTaskError)))

    def _give_shifts(self) -> None:
        ask_shards = time.monotonic() > self._shards_asked_at + _SHARD_REPORT_SECONDS
        if ask_shards:
            self._shards_asked_at = time.monotonic()
        for part, member in self._members.items():
            queued, seconds = (int(ask_shards), 0.0) if part.role == "replay" else (2, _SHIFT_SECONDS)
            while member.admitted and len(member.calls) < queued:
                member.calls.append(member.handle.work.remote(seconds).future())

    def _limit_seconds(self, part: Part) -> float:
        if self._halted and part.role == "actor":  # the others hold what is to be saved
            return _HALT_SECONDS
        start_seconds = _START_SECONDS_PER_PART * math.ceil(len(self._parts) / usable_cores())
        return self._timeout_seconds + (0 if part in self.processes else start_seconds)

    def _pump(self, *others: Future[Any]) -> float:
        """Keep the parts at work, and collect their answers. Returns the seconds spent waiting, unless suspended."""
        if not self._halted:
            self._give_shifts()
        began, heads = time.monotonic(), [member.calls[0] for member in self._members.values() if member.calls]
        concurrent.futures.wait([*others, *heads, _NEVER], _WAIT_SECONDS, "FIRST_COMPLETED")
        waited = min(time.monotonic() - began, 5 * _WAIT_SECONDS)
        for part, member in list(self._members.items()):
            try:
                member.silent_seconds += waited if member.calls else 0
                while member.calls and member.calls[0].done():
                    answer, member.silent_seconds = member.calls.popleft().result(), 0
                    if part in self.processes:
                        self._reports.append(answer)
                    else:
                        self.processes[part] = answer
                        self._started.append(part)
                if member.calls and member.silent_seconds > self._limit_seconds(part):
                    raise Frozen(part, self._limit_seconds(part))
            except (RayError, Frozen) as error:
                self._fail(part, error)
        return waited

    def _take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def advance(self) -> list[Report]:
        self._pump()
        return self._take_reports()

    def _check_up(self, parts: Sequence[Part]) -> None:
        if down := [part for part in parts if part not in self.processes]:
            raise Down(f"{down[0]} is down.")

    def call(self, parts: Sequence[Part], method: str, *args: Any) -> list[Any]:
        self._check_up(parts)
        futures = [self._members[part].handle.call.remote(method, *args).future() for part in parts]
        waited, results = 0.0, []
        for part, future in zip(parts, futures, strict=True):
            try:
                while not future.done():
                    waited += self._pump(future)
                    self._check_up(parts)
                    if waited > self._timeout_seconds:
                        raise Frozen(part, self._timeout_seconds)
                results.append(future.result())
            except (RayError, Frozen) as error:
                self._fail(part, error)
                self._check_up(parts)
        return results

    def fetch(self, part: Part, method: str, *args: Any) -> Any:
        time.sleep(_FETCH_PAUSE_SECONDS)
        try:
            return ray.get(self._members[part].handle.call.remote(method, *args), timeout=self._timeout_seconds)
        except (KeyError, RayError):
            raise Down(f"{part} did not hand over its state") from None

    def halt(self) -> list[Report]:
        self._halted = True
        for part in [part for part in self._members if part not in self.processes]:  # still starting
            ray.kill(self._members.pop(part).handle)
        for roles in ((), ("replay",)):  # the shards report last, once the others have stopped calling them
            for part, member in self._members.items():
                if part.role in roles:
                    member.calls.append(member.handle.work.remote(0).future())
            while any(member.calls for member in self._members.values()):
                self._pump()
        return self._take_reports()
