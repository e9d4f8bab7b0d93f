"""The transport in which the roles take turns on the caller's thread, so that a run is exactly repeatable."""

import contextlib
import os
from typing import Any, NamedTuple, Self

import torch

from qfleet.common.config import Config
from qfleet.common.errors import RunFailed
from qfleet.common.hardware import keep_large_blocks
from qfleet.common.messages import Arrays, Reply
from qfleet.common.task import Task
from qfleet.learner.update import choose_device
from qfleet.runtime.parts import Host, Part, Report, parts_of
from qfleet.runtime.watchdog import Watchdog

_ROUNDS = 4  # between reports


class Done(NamedTuple):
    value: Any

    def done(self) -> bool:
        return True

    def result(self) -> Any:
        return self.value


class LocalPort(NamedTuple):
    host: Host

    def call(self, method: str, *args: Any) -> Reply:
        return Done(self.host.call(method, *args))


class LocalBroadcast:
    def put(self, arrays: Arrays) -> Arrays:
        return arrays

    def fetch(self, ticket: Arrays) -> Reply:
        return Done(ticket)


class InProcess:
    dashboard: str | None = None

    def __init__(self, config: Config, task: Task) -> None:
        self._config, self._task = config, task
        self._watchdog = Watchdog(config.runtime.timeout_seconds)
        self.hosts: dict[Part, Host] = {}
        self.processes = [
            {"role": part.role, "name": str(part), "pid": os.getpid(), "node": "127.0.0.1"} for part in parts_of(config)
        ]

    def __enter__(self) -> Self:
        keep_large_blocks()
        on_gpu = choose_device(self._config.learner.device).type == "cuda"
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._watchdog)
            stack.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count()) if on_gpu else []))
            if on_gpu:
                stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            for part in parts_of(self._config):
                self._watchdog.watch(part)
                shards = [LocalPort(host) for host in self.hosts.values() if host.part.role == "replay"]
                self.hosts[part] = Host(part, self._config, self._task, shards, LocalBroadcast())
                if part.role != "replay":
                    stack.callback(self.call, part, "close")
            self._watchdog.watch(None)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(RunFailed):  # the run is saved; an environment that cannot close changes nothing
            self._stack.close()
        self.hosts.clear()

    def advance(self) -> list[Report]:
        for host in [host for host in self.hosts.values() if host.part.role != "replay"] * _ROUNDS:
            self._watchdog.watch(host.part)
            host.turn()
        return self.halt()

    def call(self, part: Part, method: str, *args: Any) -> Any:
        self._watchdog.watch(part)
        try:
            return self.hosts[part].call(method, *args)
        finally:
            self._watchdog.watch(None)

    def halt(self) -> list[Report]:
        self._watchdog.watch(None)
        return [host.report() for host in self.hosts.values()]
