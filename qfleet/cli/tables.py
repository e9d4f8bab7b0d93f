"""The commands `collect` and `fit`."""

import contextlib
import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import qfleet
from qfleet.cli import options as o


def collect(
    env: Annotated[str, Argument(help="keepaway, car_on_hill, a Gymnasium id or my_module:make_env.")],
    episodes: Annotated[str, Option(metavar="N", help="Whole episodes to play.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .parquet or .csv file.")],
    policy: Annotated[
        str | None, Option(metavar="RUN", help="A run folder; on keepaway also hold or scripted. Default: random.")
    ] = None,
    epsilon: Annotated[float, Option(metavar="E", help="The share of random actions among the policy's.")] = 0.0,
    assignments: o.Assignments = None,
    seed: o.Seed = None,
) -> None:
    """Play episodes, and write a table with a row for each transition."""
    from qfleet.actors.envs import bundled

    o.find_users_modules(Path(policy) if policy else None)
    with contextlib.redirect_stdout(sys.stderr):
        table = qfleet.collect(
            env,
            episodes=episodes,
            out=out,
            policy=policy,
            epsilon=epsilon,
            settings=o.settings_of(assignments),
            seed=seed or 0,
            on_game=o.count_games,
        )
    games, gamma = table["episode"].n_unique(), bundled.GAMMAS.get(bundled.spelt_as_registered(env))
    mean = table["reward"].to_numpy().sum() / games
    print(f"Wrote {len(table):,} transitions of {games:,} episodes, with a mean score of {mean:,.4g}.")
    print(f"To fit them: qfleet fit {shlex.quote(str(out))}{f' --set learner.gamma={gamma:g}' if gamma else ''}")


def fit(
    data: Annotated[Path, Argument(help="A CSV or Parquet file of transitions, or a log of decisions.")],
    run: o.NewRun = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="fqi, the default, or batch-replay.")] = None,
    config: o.ConfigFile = None,
    assignments: o.Assignments = None,
    seed: o.Seed = None,
    obs: Annotated[
        list[str] | None, Option(metavar="A,B", help="The observation's columns; * matches any text. Default: obs_*.")
    ] = None,
    action: Annotated[str, Option(metavar="COLUMN", help="Numbers or words.")] = "action",
    reward: Annotated[str, Option(metavar="COLUMN", help="What followed the row's action.")] = "reward",
    episode: Annotated[str | None, Option(metavar="COLUMN", help="Default: episode, if there is one.")] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="A log's order. Default: that of its rows.")] = None,
    last_row: Annotated[
        str | None,
        Option(metavar="KIND", help="How a log's episodes end: terminal, or truncated if only the log does."),
    ] = None,
    holdout: Annotated[float, Option(metavar="SHARE", help="Of the episodes, for the Bellman error.")] = 0.1,
    as_json: o.AsJson = False,
) -> None:
    """Fit a policy to a table, in one process, and say how far it can be trusted."""
    o.find_users_modules()
    with contextlib.redirect_stdout(sys.stderr):
        made = qfleet.fit(
            data,
            preset=preset,
            config=config,
            settings=o.settings_of(assignments),
            run=run,
            seed=seed,
            obs=[name for names in obs or () for name in names.split(",")],
            action=action,
            reward=reward,
            episode=episode,
            time=time,
            last_row=last_row,
            holdout=holdout,
        )
    if as_json:
        print(json.dumps(made.fit_report | {"run": str(made.path)}))
    else:
        print("\n".join(_lines(made.fit_report, made.config.rounds.tolerance)))
        print(f"Saved. To use it in Python: qfleet.load({str(made.path)!r}).act(observations)")


def _lines(report: dict[str, Any], tolerance: float) -> list[str]:
    lines = [f"Transitions: {report['rows']:,}. Episodes: {report['episodes']:,}."]
    if not report["rewards_vary"]:
        lines.append("Every reward is the same, so only the episodes' ends can tell the actions apart.")
    if report["fits"]:
        verdict = "converged" if report["converged"] else "not converged" if tolerance else "stopped"
        lines.append(
            f"Convergence: {verdict} after {report['fits']:,} fits. The last change in Q was {report['q_change']:.3g}, "
            f"and the largest Q is {report['largest_q']:.4g} in size."
        )
        lines += ["If that change matters to you, raise rounds.fits."] * (not report["converged"])
    if held := report["held_out"]:
        lines.append(
            f"Bellman error: {held['bellman_error']:.3g} on {held['rows']:,} held-out transitions of "
            f"{held['episodes']:,} episodes, against {held['typical_q']:.3g} for Q and {held['typical_reward']:.3g} "
            "for rewards (root mean squares)."
        )
    else:
        lines.append("Bellman error: not measured, since nothing was held out: that needs --holdout and 50 rows.")
    lines.append(f"Agreement: the policy takes the logged action in {report['agreement']:.1%} of the rows.")
    names = [repr(row["action"]) for row in report["actions"]]
    width = max(len("Action"), *map(len, names))
    lines.append(f"{'Action':{width}}  {'Rows':>9}  {'Log':>6}  {'Policy':>6}")
    for name, row in zip(names, report["actions"], strict=True):
        note = "  hardly covered by the data: do not trust its Q-values" * row["thin"]
        lines.append(f"{name:{width}}  {row['rows']:9,}  {row['log_share']:6.1%}  {row['policy_share']:6.1%}{note}")
    return lines
