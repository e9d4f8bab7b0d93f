"""Published Atari scores.

In reference_scores.csv, `random` and `human` are from Wang et al. (2016), as read from DeepMind's DQN Zoo, and
`dqn_nature` is from Mnih et al. (2015), as read from ChainerRL.
"""

import csv
from pathlib import Path


def reference_scores() -> dict[str, dict[str, float]]:
    """For each of the 57 games, its published scores by column."""
    with Path(__file__).with_name("reference_scores.csv").open() as file:
        return {row.pop("game"): {k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)}


def human_normalised(game: str, score: float) -> float | None:
    """0 for random play and 1 for the human tester; None for a game outside the 57."""
    scores = reference_scores().get(game)
    return (score - scores["random"]) / (scores["human"] - scores["random"]) if scores else None
