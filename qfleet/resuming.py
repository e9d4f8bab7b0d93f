"""What a run that goes on may change, and the checkpoint that it goes on from."""

import contextlib
from collections.abc import Set
from typing import Any

from qfleet.common import presets, usercode
from qfleet.common.config import Config, parse_count
from qfleet.common.errors import UsageError
from qfleet.common.settings import LOGISTICS, Settings, flatten, read_any
from qfleet.runs.checkpoints import Checkpoints, State
from qfleet.runs.files import Damaged
from qfleet.runs.folder import Run
from qfleet.runtime.saving import moment_suits
from qfleet.runtime.tally import limits_reached

_PLACEMENT = ("actors.count", "replay.shards", "learner.device", "learner.gpus", "runtime.in_process")
FREE_ON_RESUME = (*LOGISTICS, "budget.")


def changes_budget(config: Config, given: Settings) -> bool:
    """A requeued `train ENV --target-score X --resume` does not: it would lift the preset's steps again each time."""
    budget = {key: value for key, value in given.items() if key.startswith("budget.")}
    return bool(budget) and not ("env.id" in given and budget == {"budget.target_score": config.budget.target_score})


def settings_to_resume(run: Run, given: Settings, state: State | None, new_budget: bool) -> Settings:
    """The run's own settings under `given`. A new budget lifts the limits that the run has already reached."""
    config = run.config
    own = read_any(config)  # with the defaults of settings newer than the run, which its preset may since have set
    if not config.env.id:
        raise UsageError(f"{run.path} was fitted to a table, in one go. Run `qfleet fit` again.")
    usercode.refuse_code_from(run.path, config.code_names)
    if new_budget and state:
        for limit in limits_reached(config.budget, state["tally"], state["seconds"]):
            del own[f"budget.{limit}"]
        if not (own | given).keys() & {"budget.steps", "budget.episodes", "budget.minutes"}:  # it needs a sure end
            own["budget.steps"] = state["steps"] + parse_count(presets.load(config.preset)["budget.steps"])
    if "learner.device" in given:
        own.pop("learner.gpus", None)
    if any(given.get(key, own.get(key)) != own.get(key) for key in _PLACEMENT):
        own.pop("learner.threads", None)  # which followed from those
    return own | given


def first_change(before: Config, now: Config, among: Set[str] = frozenset()) -> tuple[str, Any, Any] | None:
    """A setting, `among` these or else all, that differs though it cannot change on resume, with its two values."""
    old, new = flatten(before.model_dump()), flatten(now.model_dump())
    for key in sorted(among or old.keys() | new.keys(), key=lambda key: (key != "preset", key != "env.id", key)):
        differs = usercode.unmarked(repr(old.get(key))) != usercode.unmarked(repr(new.get(key)))
        if differs and not key.startswith(FREE_ON_RESUME):
            return key, old.get(key), new.get(key)
    return None


def check_unchanged(before: Config, now: Config) -> None:
    if change := first_change(before, now):
        raise UsageError(
            "{} cannot change on resume: the run has {!r}, not {!r}. Only the budget, the placement, checkpoint.* and "
            "runtime.* can.".format(*change)
        )


def point_of_departure(checkpoints: Checkpoints, latest: State, config: Config) -> State:
    """The latest checkpoint; or for an exact resume with a larger budget, the one from before the old budget told."""
    if latest["before_budget"] is None:
        return latest
    with contextlib.suppress(Damaged):
        marked = checkpoints.read(latest["before_budget"])
        larger = (config.budget.steps or 2**63) > latest["budget_steps"]
        if larger and moment_suits(config, marked):
            checkpoints.forget_after(marked["number"])
            return marked | {"best_score": latest["best_score"]}
    return latest
