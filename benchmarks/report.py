"""Timing, and writing a section of the docs."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from qfleet.common.hardware import usable_cores

ROOT = Path(__file__).parents[1]


def per_second(work: Callable[[], float], seconds: float = 1.0) -> float:
    """Call `work`, which returns how much it did, for about this long after one call that is not counted."""
    work()
    began, done = time.perf_counter(), 0.0
    while (elapsed := time.perf_counter() - began) < seconds:
        done += work()
    return done / elapsed


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _cpu_facts() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    return dict(re.findall(r"(.+?)\s*: (.*)", cpuinfo.read_text())) if cpuinfo.exists() else {}


def kind(device: str = "cpu") -> str:
    """Names the sections that the docs keep for each kind of machine."""
    flags = _cpu_facts().get("flags", "")
    return "cuda" if device == "cuda" else "amx" if "amx_bf16" in flags else "bf16" if "bf16" in flags else "fp32"


def machine(device: str = "cpu") -> str:
    facts, arithmetic = _cpu_facts(), {"amx": "with AMX", "bf16": "with bf16", "fp32": "without bf16"}[kind()]
    family = f", family {facts['cpu family']}" if "cpu family" in facts else ""
    gpu = f", and one {torch.cuda.get_device_name()}" if device == "cuda" else ""
    return f"{usable_cores()} cores of {facts.get('model name', platform.machine())}{family}, {arithmetic}{gpu}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def write_section(name: str, *paragraphs: str, page: str = "performance.md") -> None:
    """Replace what stands between the section's markers."""
    path, text = ROOT / "docs" / page, "\n\n".join(paragraphs)
    print(text)
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    before, rest = path.read_text().split(start)
    _, after = rest.split(end)
    path.write_text(f"{before}{start}{text}\n{end}{after}")
