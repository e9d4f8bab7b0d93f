"""What runs inside a part's Ray actor: its host, and its links to the other parts."""

import concurrent.futures
import contextlib
import os
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import ray
from ray import cloudpickle
from ray.exceptions import RayError

from qfleet.common import usercode
from qfleet.common.config import Config
from qfleet.common.errors import UsageError, blame
from qfleet.common.hardware import keep_large_blocks, never_preempt
from qfleet.common.messages import Arrays, Reply, Unreachable
from qfleet.common.task import Task
from qfleet.runtime.local_ray import Environment, set_environment
from qfleet.runtime.parts import LEARNER, Host, Part, Report

_WEIGHTS_HELD = 4
_SHORTEST_PAUSE_SECONDS = 0.001
_LEARNERS_LONGEST_PAUSE_SECONDS = 0.1
_PAUSE_SECONDS_PER_ACTOR = 0.008  # bounds the calls that waiting actors make to a shard

_unanswered: set[concurrent.futures.Future[Any]] = set()  # the calls of this process


class RayReply:
    """A remote result, as a role sees it. The supervisor hears from the part that was called why it failed."""

    def __init__(self, reference: Any, timeout_seconds: float) -> None:
        self._reference, self.future = reference, reference.future()
        self._deadline = time.monotonic() + timeout_seconds
        _unanswered.add(self.future)
        self.future.add_done_callback(_unanswered.discard)

    def done(self) -> bool:
        return self.future.done() or time.monotonic() > self._deadline

    def result(self) -> Any:
        try:
            return self.future.result(0)
        except (RayError, TimeoutError) as error:
            _unanswered.discard(self.future)
            raise Unreachable(str(error)) from None


class RayPort(NamedTuple):
    handle: Any
    timeout_seconds: float

    def call(self, method: str, *args: Any) -> RayReply:
        return RayReply(self.handle.call.remote(method, *args), self.timeout_seconds)


class _WeightsReply(RayReply):
    def result(self) -> Arrays | None:
        with contextlib.suppress(Unreachable):
            return super().result()
        return None


class RayBroadcast:
    """Weights lie in the object store, so each node fetches them once.

    Ray can lose count of a reference that passes through a shard, and free the weights as soon as the learner lets go
    of them. So the learner holds the last few, and an actor that still comes too late waits for newer ones.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._held: deque[Any] = deque(maxlen=_WEIGHTS_HELD)

    def put(self, arrays: Arrays) -> Any:
        self._held.append(ray.put(arrays))
        return self._held[-1]

    def fetch(self, ticket: Any) -> Reply:
        return _WeightsReply(ticket, self._timeout_seconds)


class UsersContext(NamedTuple):
    """What a worker needs to run the user's code as the supervisor would."""

    environment: Environment
    import_path: list[str]
    objects: bytes  # unpickled only once the import path is set

    @classmethod
    def capture(cls, config: Config) -> "UsersContext":
        named = {name: usercode.unimportable[name] for name in config.code_names if name in usercode.unimportable}
        try:
            objects = cloudpickle.dumps((named, gym.registry.get(config.env.id)))  # it may be registered only here
        except Exception as error:
            raise UsageError(
                f"Your environment, network or loss cannot be sent to Ray's workers: {error}. "
                "Move it to a module, or train in one process."
            ) from None
        return cls({}, [str(Path(entry).absolute()) for entry in sys.path], objects)

    def install(self) -> None:
        set_environment(self.environment)
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        named, spec = cloudpickle.loads(self.objects)
        usercode.unimportable.update(named)
        if spec:
            gym.registry[spec.id] = spec


def _exit_with_raylet(raylet_pid: int) -> None:
    """Ray would leave this process up for a minute after the supervisor, and so its local Ray, is killed."""
    while os.getppid() == raylet_pid:
        time.sleep(1)
    os._exit(1)


class RayHost:
    """A plain Ray actor, with one call at a time. A role works only while the supervisor keeps calling `work`."""

    def __init__(self, part: Part) -> None:
        self._part = part
        threading.Thread(target=_exit_with_raylet, args=(os.getppid(),), daemon=True).start()

    def __repr__(self) -> str:
        return str(self._part)

    def start(self, config: Config, task: Task, incarnation: int, users: UsersContext) -> dict[str, Any]:
        with blame(str(self._part)):
            users.install()
        if self._part.role != "replay":
            keep_large_blocks()
        if self._part != LEARNER:
            never_preempt()
        self._host = Host(self._part, config, task, RayBroadcast(config.runtime.timeout_seconds), incarnation)
        # Each pause ends in a call. An actor that waits is two grants ahead of need, so it can ask seldom.
        self._longest_pause, self._slack_turns, self._backoff = _LEARNERS_LONGEST_PAUSE_SECONDS, 0.0, 7
        if self._part.role == "actor":
            actors_per_shard = max(1, (config.actors.count or 1) / (config.replay.shards or 1))
            self._longest_pause = _PAUSE_SECONDS_PER_ACTOR * actors_per_shard
            self._slack_turns, self._backoff = config.grant_ticks / 2, 6
        self._pause, self._turn_seconds = _SHORTEST_PAUSE_SECONDS, 0.0
        node = ray.util.get_node_ip_address()
        return {"role": self._part.role, "name": str(self._part), "pid": os.getpid(), "node": node}

    def call(self, method: str, *args: Any) -> Any:
        return self._host.call(method, *args)

    def work(self, seconds: float) -> Report:
        """Step the role for this long, pausing ever longer while it has nothing to do."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            began = time.monotonic()
            if self._host.turn():
                self._pause, self._turn_seconds = _SHORTEST_PAUSE_SECONDS, time.monotonic() - began
            else:
                concurrent.futures.wait(_unanswered.copy(), seconds)  # only an answer can bring it work
                time.sleep(max(0, began + self._pause - time.monotonic()))
                longest = max(self._longest_pause, min(self._slack_turns * self._turn_seconds, seconds))
                self._pause = min(self._backoff * self._pause, longest)
        return self._host.report()


# The dashboard shows these class names.
class Actor(RayHost): ...


class ReplayShard(RayHost): ...


class Learner(RayHost): ...


CLASSES = {"actor": Actor, "replay": ReplayShard, "learner": Learner}
