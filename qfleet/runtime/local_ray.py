"""A Ray of the run's own, that listens on loopback alone, makes no outside request and leaves no process behind."""

import contextlib
import logging
import os
import signal
import socket
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psutil
import ray
from ray._private import ray_constants

from qfleet.common.errors import blame
from qfleet.common.hardware import usable_cores, usable_memory_bytes

Environment = Mapping[str, str | None]


class LocalRay(NamedTuple):
    dashboard_url: str | None
    users_environment: Environment  # what Ray's processes were given other values for; a part restores it


def set_environment(values: Environment) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _private_environment(closed_port: int) -> dict[str, str]:
    # Ray's dashboard asks three cloud metadata addresses whatever its settings, but it follows the proxy variables.
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{closed_port}")
    proxies["no_proxy"] = "127.0.0.1,localhost,::1"
    return {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # puts every listener on 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
    }


@contextlib.contextmanager
def _patched(module: object, name: str, value: object) -> Iterator[None]:
    """For settings that Ray reads when it is imported, which the caller may have done already."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextlib.contextmanager
def _sigterm_kept_from_ray() -> Iterator[None]:
    """Ray's processes inherit a blocked SIGTERM, so that one sent to the group leaves them up for the last save."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        # ray.init would put in a handler of its own, which exits at once.
        with _patched(ray._private.utils, "set_sigterm_handler", lambda _: None):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _with_descendants(roots: set[psutil.Process]) -> set[psutil.Process]:
    found = set(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            found.update(root.children(recursive=True))
    return found


def _shut_down(roots: set[psutil.Process]) -> None:
    """Disconnect, and kill what Ray started: with SIGTERM blocked, asking each process first would only take time."""
    processes = _with_descendants(roots)
    node = ray._private.worker._global_node

    def kill_all(**_: object) -> None:
        processes.update(_with_descendants(roots))
        _end(processes)

    try:
        if node is not None:
            node.kill_all_processes = kill_all
        ray.shutdown()
    finally:
        kill_all()
        for _ in range(100):
            if not any(map(_is_alive, psutil.wait_procs(processes, timeout=0.05)[1])):
                break


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def local_ray(object_store_bytes: int, gpus: int = 0, dashboard: bool = True) -> Iterator[LocalRay]:
    """Start Ray, sized from the cores and memory that this process may use, and connect to it."""
    with contextlib.ExitStack() as stack:
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))  # held, and never listened on
        private = _private_environment(closed.getsockname()[1])
        users = {name: os.environ.get(name) for name in private}
        stack.enter_context(_patched(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_patched(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        others, roots = set(psutil.Process().children()), set[psutil.Process]()
        stack.callback(_shut_down, roots)
        try:
            set_environment(private)
            with blame("Starting Ray"), _sigterm_kept_from_ray(), warnings.catch_warnings(action="ignore"):
                context = ray.init(
                    address="local",
                    num_cpus=usable_cores(),
                    num_gpus=gpus,
                    object_store_memory=object_store_bytes,
                    include_dashboard=dashboard,
                    dashboard_host="127.0.0.1",
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _memory=usable_memory_bytes(),
                )
        finally:
            set_environment(users)
            roots.update(set(psutil.Process().children()) - others)
        yield LocalRay(context.dashboard_url, users)
