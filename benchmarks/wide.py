"""Whole runs with default settings on unlike tasks: from the CLI and from Python, on Ray and in one process."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars

import qfleet
from benchmarks.report import ROOT, machine, table, write_section

BIG = {"replay.capacity": "2M", "replay.min_size": "2M", "actors.envs": 64}
# The environment, the steps to play, and settings.
TASKS = {
    "Pong": ("pong", 20_000, {}),
    "Enduro, a busy game": ("enduro", 18_000, {}),
    "CartPole": ("CartPole-v1", 40_000, {}),
    "CartPole at 2 ms a step": ("benchmarks.slow_env:Slow", 5000, {}),
    "CartPole with a full replay of 2M": ("CartPole-v1", 2_030_000, BIG),
}
GPU_TASKS = {
    "Pong to +18, `gpu` preset": ("pong", 3_000_000, {"preset": "gpu", "budget.target_score": 18, "budget.minutes": 3})
}
API = "import json, sys, qfleet; env, options = json.loads(sys.argv[1]); qfleet.train(env, **options)"


def measure(env: str, steps: int, settings: dict[str, object], cli: bool, in_process: bool) -> list[str]:
    settings = settings | {
        "budget.steps": steps,
        "runtime.in_process": in_process,
        "runtime.metrics_every_seconds": 0.2,
    }
    with tempfile.TemporaryDirectory() as folder:
        flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        api = ["-c", API, json.dumps([env, {"run": folder, "settings": settings}])]
        command = ["-m", "qfleet", "train", env, "--run", folder, *flags] if cli else api
        began, log = time.monotonic(), Path(folder, "metrics.jsonl")
        with subprocess.Popen([sys.executable, *command], cwd=ROOT, stdout=sys.stderr) as process:
            while process.poll() is None and not (log.exists() and re.search(r'"steps": [1-9]', log.read_text())):
                time.sleep(0.05)
            first_step = time.monotonic() - began
        whole, due = time.monotonic() - began, "target_score" if "budget.target_score" in settings else "steps"
        if process.returncode or (run := qfleet.Run(folder)).status["reason"] != due:
            sys.exit(f"This did not end on its {due}: {command}")
        learning = run.metrics.filter(polars.col("updates") > 0, polars.col("steps") < steps)
        rate = (learning["steps"][-1] - learning["steps"][0]) / (learning["seconds"][-1] - learning["seconds"][0])
        return [f"{run.metrics['steps'][-1]:,}", f"{rate:,.0f}", f"{first_step:.1f}", f"{whole:.1f}"]


def main(gpu: bool) -> None:
    rows = []
    for name, task in (GPU_TASKS if gpu else TASKS).items():
        for in_process, cli in [(False, True)] if gpu else [(False, True), (False, False), (True, True), (True, False)]:
            way = f"{'One process' if in_process else 'Ray'}, {'CLI' if cli else 'Python'}"
            rows.append([name, way, *measure(*task, cli, in_process)])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Task", "Way", "Steps", "Steps/s while learning", "Seconds to the first step", "Seconds in all"]
    device = "cuda" if gpu else "cpu"
    write_section(f"wide-{device}", f"On {machine(device)}, one run each.", table(header, rows))


if __name__ == "__main__":
    main(gpu="--gpu" in sys.argv)
