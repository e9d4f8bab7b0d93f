"""Online learning, batch replay and fitted Q iteration on Keepaway, each with tiles and with one hidden layer."""

import argparse
import itertools
import multiprocessing
import os
import tempfile
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
from scipy import stats

import qfleet
from benchmarks.report import ROOT, table, write_section
from qfleet.common.hardware import usable_cores

Method = tuple[str, str]  # preset and Q-function

EPISODES = {"online": 1200, "batch-replay": 200, "fqi": 200}
TUNING_SEEDS = (100, 101)
WINDOW = 50  # episodes in the running mean
LEVELS = (6, 8, 10, 12)  # of hold time, in seconds
# Each method gets the same exploration, and three candidates for each Q-function.
SHARED = {"exploration": {"epsilon_start": 0.01, "epsilon_end": 0.01}, "learner.threads": 1}
RATE = "learner.learning_rate"
CANDIDATES: dict[Method, list[dict[str, Any]]] = {
    ("online", "tiles"): [{RATE: rate} for rate in (0.03, 0.1, 0.3)],
    ("online", "mlp"): [{RATE: rate} for rate in (1e-4, 3e-4, 1e-3)],
    ("batch-replay", "tiles"): [{RATE: rate} for rate in (0.03, 0.1, 0.3)],
    ("batch-replay", "mlp"): [{RATE: rate} for rate in (1e-3, 3e-3, 1e-2)],
    ("fqi", "tiles"): [{RATE: rate} for rate in (0.03, 0.1, 0.3)],
    ("fqi", "mlp"): [{RATE: rate} for rate in (1e-3, 3e-3, 1e-2)],
}
CHOSEN: dict[Method, int] = dict(zip(CANDIDATES, (2, 2, 2, 0, 1, 0), strict=True))  # by --tune
COLOURS = {"online": "#0072B2", "batch-replay": "#D55E00", "fqi": "#009E73"}


def hold_times(method: Method, candidate: int, seed: int) -> np.ndarray:
    """Of each training episode, in order. The episodes after a divergence count as 0."""
    preset, network = method
    with tempfile.TemporaryDirectory() as folder:
        where = {"run": folder, "in_process": True, "progress": False, "seed": seed, "episodes": EPISODES[preset]}
        settings = SHARED | CANDIDATES[method][candidate]
        try:
            qfleet.train("keepaway", preset=preset, network=network, settings=settings, **where)
        except qfleet.RunFailed as failure:
            if "diverged" not in str(failure):
                raise
            print(*method, settings[RATE], "seed", seed, failure, flush=True)
        times = qfleet.Run(folder).episodes["score"].to_numpy()
        return np.pad(times, (0, EPISODES[preset] - len(times)))


def run_all(jobs: list[tuple[Method, int, int]]) -> dict[tuple[Method, int, int], np.ndarray]:
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(usable_cores()) as pool:
        return dict(zip(jobs, pool.starmap(hold_times, jobs, chunksize=1), strict=True))


def tune() -> dict[Method, int]:
    """The candidate with the best mean hold time over all its episodes."""
    found = run_all(list(itertools.product(CANDIDATES, range(3), TUNING_SEEDS)))
    means = {m: [np.mean([found[m, c, seed] for seed in TUNING_SEEDS]) for c in range(3)] for m in CANDIDATES}
    rows = [[*m, *(f"{CANDIDATES[m][c][RATE]:g}: {means[m][c]:.2f}" for c in range(3))] for m in CANDIDATES]
    write_section(
        "tuning", table(["Method", "Q-function", *["Learning rate: mean hold time, s"] * 3], rows), page="methods.md"
    )
    return {method: int(np.argmax(scores)) for method, scores in means.items()}


def running_means(times: np.ndarray) -> np.ndarray:
    """[seeds, episodes]. The first episodes have a shorter window."""
    return np.array([pl.Series(row).rolling_mean(WINDOW, min_samples=1).to_numpy() for row in times])


def half_width(values: np.ndarray) -> np.ndarray:
    """Of the 95% interval of the mean over the first axis."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def draw(curves: dict[Method, np.ndarray], scripted: float) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for (preset, network), curve in curves.items():
        episodes = np.unique(np.geomspace(10, curve.shape[1], 80).astype(int))
        mean, spread, panel = (
            curve.mean(0)[episodes - 1],
            half_width(curve)[episodes - 1],
            panels[int(network == "mlp")],
        )
        panel.plot(episodes, mean, color=COLOURS[preset], label=preset)
        panel.fill_between(episodes, mean - spread, mean + spread, color=COLOURS[preset], alpha=0.2, linewidth=0)
    for panel, title in zip(panels, ("Tile coding", "One hidden layer"), strict=True):
        panel.axhline(scripted, color="grey", linestyle="--", label="scripted keeper")
        panel.set(title=title, xscale="log", xlabel="Episodes")
    panels[0].set(ylabel=f"Hold time, s (mean of the last {WINDOW})", ylim=(0, None))
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(ROOT / "docs" / "keepaway.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="choose the learning rates again, on other seeds")
    options = parser.parse_args()
    chosen = tune() if options.tune else CHOSEN
    found = run_all([(method, chosen[method], seed) for method in CANDIDATES for seed in range(options.seeds)])
    curves = {
        m: running_means(np.array([found[m, chosen[m], seed] for seed in range(options.seeds)])) for m in CANDIDATES
    }
    scripted = qfleet.collect("keepaway", episodes=1000, policy="scripted")["reward"].to_numpy().sum() / 1000
    draw(curves, scripted)
    rows = []
    for method, curve in curves.items():
        reached = [np.flatnonzero(curve.mean(0)[WINDOW - 1 :] >= level) for level in LEVELS]
        needed = [f"{where[0] + WINDOW:,}" if len(where) else "not reached" for where in reached]
        rows.append([*method, *needed, f"{curve.shape[1]:,}", ", ".join(f"{last:.1f}" for last in curve[:, -1])])
    header = [
        "Method",
        "Q-function",
        *(f"Episodes to {level} s" for level in LEVELS),
        "Episodes run",
        "Last hold time of each seed, s",
    ]
    write_section("comparison", table(header, rows), page="methods.md")


if __name__ == "__main__":
    main()
