"""How well the default recipes learn: whole commands, one at a time, timed from their start to their exit."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import polars as pl

import qfleet
from benchmarks.compare import ENVIRONMENT
from benchmarks.report import ROOT, kind, machine, table, write_section

PAGE = "recipe.md"
SEEDS = range(5)  # tuning uses seeds from 100
BREAKOUT_SEED = 2  # the late values were chosen on seeds 0 and 1
PONG_SCORE, PEERS_MULTIPLE = 18, 10
CONTROL_SCORES = {"CartPole-v1": 475, "Acrobot-v1": -100}
CURVES, STRETCH_FRAMES = ROOT / "docs" / "recipe-sticky.csv", 200_000
# Mean training scores over the 1M frames before 4M and before 10M, of five seeds: google/dopamine at 5873f54.
TUNED_ON = {
    "pong": (-16.73, 12.37),
    "breakout": (16.19, 43.83),
    "boxing": (8.68, 60.44),
    "freeway": (27.7, 32.12),
    "enduro": (430.34, 1572.54),
}
# The same figures, from google/dopamine at 9f616b9, for games that played no part in choosing the recipe.
RAINBOW = TUNED_ON | {"seaquest": (375.92, 1571.07), "qbert": (1151.96, 5153.99)}
PANELS_IN_A_ROW = 4


def train(folder: Path, env: str, *flags: object) -> tuple[qfleet.Run, float]:
    path, began = Path(tempfile.mkdtemp(prefix=env, dir=folder)), time.monotonic()
    subprocess.run([sys.executable, "-m", "qfleet", "train", env, "--run", path, *map(str, flags)], check=True)
    return qfleet.Run(path), time.monotonic() - began


def time_to(folder: Path, env: str, score: float, seed: int) -> tuple[qfleet.Run, float]:
    """The seconds are infinite if the budget ends the run first."""
    run, seconds = train(folder, env, f"--target-score={score}", "--seed", seed)
    return run, seconds if run.last_metrics["score"] >= score else float("inf")


def draw(name: str, panels: dict[str, list[pl.DataFrame]], axis: str) -> str:
    rows, columns = math.ceil(len(panels) / PANELS_IN_A_ROW), min(len(panels), PANELS_IN_A_ROW)
    figure = plt.figure(figsize=(2 + 2 * columns, 2.4 * rows), layout="constrained")
    figure.supylabel("Training score", fontsize="medium")
    for number, (title, curves) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(rows, columns, number, title=title, xlabel=axis.capitalize())
        for curve in curves:
            panel.plot(curve[axis], curve["score"], linewidth=1)
    figure.savefig(ROOT / "docs" / f"recipe-{name}.png", dpi=100)
    return f"![Training score over {axis}](recipe-{name}.png)"


def race(seconds: float, options: argparse.Namespace) -> str:
    if not options.multiple:
        return "Stable-Baselines3 was left out of this run."
    command = [
        options.peers_python,
        "-m",
        "benchmarks.peers.sb3_race",
        str(PONG_SCORE),
        str(options.multiple * seconds),
    ]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE)
    if done.returncode:
        return f"Stable-Baselines3 failed, with status {done.returncode}."
    peer = json.loads(done.stdout.splitlines()[-1])
    return (
        f"Straight afterwards, Stable-Baselines3 {peer['version']} on seed 0 "
        f"{'reached' if peer['score'] >= PONG_SCORE else 'was stopped at'} {peer['score']:+.1f} after "
        f"{peer['steps']:,} steps and {peer['seconds']:,.0f} s, "
        f"which is {peer['seconds'] / seconds:.1f} times the median."
    )


def pong(folder: Path, options: argparse.Namespace) -> None:
    runs, seconds = zip(*(time_to(folder, "pong", PONG_SCORE, seed) for seed in SEEDS), strict=True)
    against_the_peer = race(statistics.median(seconds), options)
    rows = [
        ("Seconds", seconds, ".0f"),
        ("Steps", [run.last_metrics["steps"] for run in runs], ",.0f"),
        ("`eval`, 30 games", [qfleet.evaluate(run.path).mean for run in runs], ".1f"),
    ]
    cells = [[name, *(f"{v:{form}}" for v in (*values, statistics.median(values)))] for name, values, form in rows]
    section, header = f"pong-{kind()}", ["Seed", *map(str, SEEDS), "Median"]
    figure = draw(section, {"pong": [run.metrics for run in runs]}, "seconds")
    write_section(section, f"On {machine()}.", table(header, cells), against_the_peer, figure, page=PAGE)


def sticky(folder: Path, options: argparse.Namespace) -> None:
    """Each game's curve replaces its last one as soon as it is played."""
    for game in options.games:
        run, _seconds = train(folder, game, "--set", "env.protocol=sticky", "--frames", "4M")
        stretch = ((pl.col("steps") - 1) // (STRETCH_FRAMES // 4) + 1) * STRETCH_FRAMES
        curve = run.episodes.group_by(pl.lit(game).alias("game"), stretch.clip(upper_bound=4_000_000).alias("frames"))
        curves = curve.agg(games=pl.len(), score=pl.col("score").mean().round(2))
        if CURVES.exists():
            curves = pl.concat([pl.read_csv(CURVES).filter(pl.col("game") != game), curves], how="vertical_relaxed")
        curves = curves.sort("game", "frames")
        curves.write_csv(CURVES)
        publish_sticky(curves)


def publish_sticky(curves: pl.DataFrame) -> None:
    rows, panels = [], {}
    for game, rainbow in RAINBOW.items():
        cells = ["not run", ""]
        if len(curve := curves.filter(game=game)):
            panels[game], last = [curve], curve.filter(pl.col("frames") > 3_000_000)
            cells = [f"{np.average(last['score'], weights=last['games']):,.1f}", f"{last['games'].sum()}"]
        rows.append([game, "yes" if game in TUNED_ON else "no", *cells, *(f"{score:,.1f}" for score in rainbow)])
    header = ["Game", "Tuned on", "qfleet at 4M frames", "Games in that mean", "Rainbow at 4M", "Rainbow at 10M"]
    write_section("sticky", table(header, rows), draw("sticky", panels, "frames"), page=PAGE)


def breakout(folder: Path, options: argparse.Namespace) -> None:
    run, _seconds = train(folder, "breakout", "--minutes", options.minutes, "--seed", BREAKOUT_SEED)
    result = qfleet.evaluate(run.path)
    write_section(
        "breakout",
        f"On {machine()}, seed {BREAKOUT_SEED} played {run.last_metrics['frames']:,} frames in {options.minutes:g} "
        f"minutes. `eval` then averaged {result.mean:.0f} over 30 games, which ranged from {min(result.scores):.0f} "
        f"to {max(result.scores):.0f}.",
        draw("breakout", {"breakout": [run.metrics]}, "seconds"),
        page=PAGE,
    )


def control(folder: Path, _: argparse.Namespace) -> None:
    rows = [
        [f"{env} to {score}", *(f"{time_to(folder, env, score, seed)[1]:.0f}" for seed in SEEDS)]
        for env, score in CONTROL_SCORES.items()
    ]
    write_section("control", f"On {machine()}.", table(["Seconds, by seed", *map(str, SEEDS)], rows), page=PAGE)


def main() -> None:
    parts: list[Callable[[Path, argparse.Namespace], None]] = [pong, control, sticky, breakout]
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python", help="the Python that has the peers installed")
    parser.add_argument("--only", nargs="+", choices=by_name, default=by_name)
    parser.add_argument("--games", nargs="+", choices=RAINBOW, default=RAINBOW, help="for the sticky part")
    parser.add_argument("--minutes", type=float, default=30, help="for the breakout part")
    parser.add_argument("--multiple", type=float, default=PEERS_MULTIPLE, help="of qfleet's time, that the peer gets")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            by_name[name](Path(folder), options)


if __name__ == "__main__":
    main()
