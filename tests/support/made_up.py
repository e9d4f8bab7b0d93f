"""Run folders with made-up scores, for what only reads them."""

import json
from pathlib import Path

import numpy as np

from qfleet.common import presets, settings
from qfleet.results.reference import reference_scores
from qfleet.runs import folder

_ATARI = {"env.protocol": "noop", "env.clip_rewards": True, "env.stack": 4, "env.max_steps": 27_000}


def score_at(game, share):
    """The score whose human-normalised value is `share`."""
    row = reference_scores()[game]
    return row["random"] + share * (row["human"] - row["random"])


def make_run(path, env="pong", score=0.0, *, seed=0, given=None, state="finished", evaluation=(), games=None, **more):
    """`score` is the evaluation's, which `evaluation` changes or, as None, leaves out. `games` are training scores."""
    atari, steps, given = env in reference_scores(), more.get("steps", 10_000), given or {}
    preset = settings.without_schedules(presets.load(given.get("preset", "fast")), given)
    flat = preset | {"env.id": env, "seed": seed} | (_ATARI if atari else {}) | given
    config = settings.to_config({"env.life_loss_ends_return": flat.get("env.protocol") == "noop"} | flat)
    run = folder.create(Path(path), config)
    games = np.linspace(0, score, 30) if games is None else np.array(games, float)
    ends = (np.arange(1, len(games) + 1) * steps // max(1, len(games))).tolist()
    _write_lines(
        run.episodes_path,
        (
            {"seconds": end / 1000, "steps": end, "actor": 0, "score": value, "length": 100, "truncated": False}
            for end, value in zip(ends, games.tolist(), strict=True)
        ),
    )
    last = {"seconds": steps / 1000, "steps": steps, "frames": steps * (4 if atari else 1), "updates": steps // 16}
    last |= {"episodes": len(games), "score": games[-20:].mean() if len(games) else None, "epsilon": 0.01}
    _write_lines(run.metrics_path, [last] * more.get("lines", 1))
    status = {"state": state, "reason": more.get("reason", "steps"), "processes": []}
    run.status_path.write_text(json.dumps(status | ({"metrics": last} if state in ("finished", "stopped") else {})))
    provenance = {"user_code_sha256": more.get("code", {}), "hardware": {"cores": 2, "device": "cpu", "bf16": True}}
    (run.path / "provenance.json").write_text(json.dumps(provenance))
    if evaluation is not None:
        usual = {"scores": [score] * 30, "mean": score, "env": env, "protocol": config.env.protocol, "epsilon": 0.001}
        usual |= {"cap_steps": 27_000, "checkpoint_steps": steps}
        (run.path / "evaluation.json").write_text(json.dumps(usual | dict(evaluation)))
    return run


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def list_sweep(path, *runs):
    rows = [{"env": "pong", "seed": 0, "varied": {}, "error": None} | run for run in runs]
    Path(path, "sweep.json").write_text(json.dumps({"format": 1, "runs": rows}))
