"""From a preset and the user's settings to one config, in which no setting is silently without effect."""

from collections.abc import Iterable
from typing import Any

from gymnasium.spaces import Discrete

from qfleet.actors.envs import bundled
from qfleet.common import presets, usercode
from qfleet.common.config import WITH_LATE_VALUES, Config
from qfleet.common.errors import UsageError
from qfleet.common.regressors import is_regressor
from qfleet.common.settings import Settings, flatten, to_config, without_schedules
from qfleet.common.task import Task

_DEFAULTS = flatten(Config().model_dump())
_DIALS = ("rounds.fits", "rounds.updates", "rounds.reset", "rounds.tolerance")
_FOR_DQN = (
    *("replay.ratio", "replay.priority_exponent", "replay.importance_exponent", "replay.first_priority"),
    *("learner.target_period_updates", "learner.publish_period_updates", "learner.weight_average"),
    *("learner.prefetch_batches", "learner.cuda_graph"),
    *("learner.gamma_start", "learner.n_step_start", "learner.anneal_steps"),
    *("learner.late_updates", *(f"learner.{name}_late" for name in WITH_LATE_VALUES)),
)
_FOR_GRADIENTS = (
    *("learner.dueling", "learner.loss", "learner.double", "learner.advantage", "learner.batch_size"),
    *("learner.optimiser", "learner.learning_rate", "learner.optimiser_epsilon", "learner.weight_decay"),
    *("learner.max_grad_norm", "rounds.updates"),
)


def default_preset(task: Task) -> str:
    return "fast" if task.images else "tabular" if isinstance(task.observations, Discrete) else "control"


def _for_network(name: str, given: Settings, task: Task) -> Settings:
    """What the preset sets for the chosen Q-function, or for the one that suits the task."""
    variants = presets.by_network(name)
    if not variants:
        return {}
    suited = "compact" if task.images else "table" if isinstance(task.observations, Discrete) else next(iter(variants))
    network = str(given.get("learner.network", suited))
    if is_regressor(network) and "regressor" not in variants:
        raise UsageError(f"learner.network = {network!r} is fitted to all the data at once. Use the fqi preset.")
    kind = network if network in variants else "regressor" if is_regressor(network) else "network"
    return {"learner.network": network} | variants.get(kind, {})


def _rule_out(keys: Iterable[str], preset: Settings, given: Settings, reason: str) -> None:
    """Drop these from the preset, and refuse any that the user has changed."""
    for key in keys:
        usual: Any = preset.pop(key, _DEFAULTS.get(key))
        if given.pop(key, usual) not in (usual, _DEFAULTS.get(key)):
            raise UsageError(f"{key} {reason}")


def merge(name: str, given: Settings, task: Task, env_id: str = "") -> Config:
    """Later wins: the preset, its settings for the Q-function, a bundled task's gamma, and `given`."""
    preset, given = presets.load(name) | _for_network(name, given, task), dict(given)
    of_task = {"learner.gamma": bundled.GAMMAS[env_id]} if env_id in bundled.GAMMAS else {}
    preset = without_schedules(preset, of_task | given) | of_task
    if "budget.minutes" in given or "budget.episodes" in given:
        del preset["budget.steps"]  # the default budget is for runs that have no other sure end
    for unit, other in (("rounds.steps", "rounds.episodes"), ("rounds.episodes", "rounds.steps")):
        if unit in given:
            preset.pop(other, None)
    config = to_config(preset | given)
    _check_method(config, preset, given)
    for choice, options in (("network", ["dueling"]), ("loss", ["double", "advantage"])):
        if usercode.is_name(getattr(config.learner, choice)):
            for key in (f"learner.{option}" for option in options):
                preset.pop(key, None)
                if given.get(key):
                    raise UsageError(
                        f"{key} is a setting of the built-in {choice}, and would do nothing to your own "
                        f"learner.{choice}. Turn it off, and write it into yours."
                    )
    return to_config(preset | given)


def _check_method(config: Config, preset: Settings, given: Settings) -> None:
    network = config.learner.network
    if is_regressor(network):
        if not config.rounds.on:
            raise UsageError(f"learner.network = {network!r} is fitted to all the data at once. Use the fqi preset.")
        if config.learner.device.startswith("cuda") or config.learner.gpus:
            raise UsageError(f"learner.network = {network!r} runs on the CPU.")
        given["learner.device"] = "cpu"
        _rule_out(_FOR_GRADIENTS, preset, given, f"is for gradient steps, and {network} takes none.")
    if not config.rounds.on:
        _rule_out(_DIALS, preset, given, "needs rounds. Set rounds.steps or rounds.episodes, or use a batch preset.")
        return
    _rule_out(_FOR_DQN, preset, given, "is for DQN. In rounds, the dials are rounds.fits and rounds.updates.")
    if config.rounds.episodes:
        preset["actors.envs"] = 1
        if given.get("actors.envs", 1) != 1:
            raise UsageError("With rounds.episodes an actor has one environment. Add actors, or use rounds.steps.")
