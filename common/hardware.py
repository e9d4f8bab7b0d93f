"""The cores and memory that this process may use, and its allocator."""

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _limits(controller: str, *files: str) -> list[list[int]]:
    """The numbers in `files`, for each control group (v1 or v2) around this process that sets a limit there."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            paths = [_CGROUP / controllers / level / file for file in files]
            words = " ".join(path.read_text() for path in paths).split() if all(map(Path.exists, paths)) else []
            if words and all(word.isdigit() for word in words):
                found.append([int(word) for word in words])
    return found


def usable_cores() -> int:
    """Cores left by the CPU affinity and any container quota."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    quotas = _limits("cpu", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory_bytes() -> int:
    """Memory that is free to take, within any container or job limit."""
    limits = _limits("memory", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def never_preempt() -> None:
    """On Linux, have this thread and those that it starts not push the learner off its core each time they wake.

    Unlike a lower priority, this leaves them their fair share when other programs are busy.
    """
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_large_blocks() -> None:
    """Have glibc reuse large blocks, so that each update does not fault its tensors in afresh."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 1 << 30)
        libc.mallopt(trim_threshold, (1 << 31) - 1)
