"""Every setting, with its type and range. docs/settings.md says what each does.

A field that is None is off, or is chosen from the task or the machine when a run is planned.
"""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from qfleet.common.usercode import is_name

_COUNT = re.compile(r"([-+]?\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)([kmb]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}

MOST_ACTORS = 10_000
SCORE_GAMES = 20  # the last games, whose mean is the training score
WITH_LATE_VALUES = ("n_step", "learning_rate", "target_period_updates", "weight_average")


def parse_count(value: Any) -> int:
    """A whole number written as 50000, 50k, 1.5M, 1e6 or 1_000_000."""
    match = _COUNT.fullmatch(str(value).strip().lower())
    if match:
        number = Decimal(match[1]) * _MULTIPLIERS[match[2]]
        if number == int(number):
            return int(number)
    raise ValueError("should be a whole number, such as 50000, 50k, 10M or 1e6")


Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0, lt=2**63)]
PositiveCount = Annotated[int, BeforeValidator(parse_count), Field(ge=1, lt=2**63)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. The new values are not validated."""
        return self.model_copy(update=changes)


class WrapperConfig(Section):
    name: str
    kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EnvConfig(Section):
    id: str = ""
    protocol: Literal["noop", "sticky"] | None = None
    full_action_space: bool = False
    clip_rewards: bool | None = None
    life_loss_ends_return: bool | None = None
    stack: Annotated[PositiveCount, Field(le=64)] | None = None
    max_steps: Annotated[PositiveCount, Field(le=500_000_000)] | None = None
    kwargs: dict[str, Any] = {}
    wrappers: list[WrapperConfig] = []


class ActorsConfig(Section):
    count: Annotated[PositiveCount, Field(le=MOST_ACTORS)] | None = None
    envs: Annotated[PositiveCount, Field(le=4096)] = 16
    cpus: Annotated[float, Field(ge=0.001)] = 1.0


class ExplorationConfig(Section):
    rule: Literal["schedule", "ladder", "boltzmann"] = "schedule"
    epsilon_start: Share = 1.0
    epsilon_end: Share = 0.01
    decay_steps: Count = 250_000
    tail_steps: Count = 0
    longest_repeat_steps: Annotated[PositiveCount, Field(le=10_000)] = 1
    ladder_base: Share = 0.4
    ladder_exponent: NonNegative = 7.0
    temperature_start: Positive = 1.0
    temperature_end: Positive = 0.01

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.epsilon_end > self.epsilon_start:
            raise ValueError(
                f"exploration.epsilon_end ({self.epsilon_end}) exceeds exploration.epsilon_start ({self.epsilon_start})"
            )
        return self


class ReplayConfig(Section):
    shards: Annotated[PositiveCount, Field(le=1024)] | None = None
    capacity: PositiveCount = 1_000_000
    min_size: PositiveCount = 20_000
    ratio: Annotated[float, Field(ge=0.001, le=100_000)] = 8.0
    chunk_steps: Annotated[PositiveCount, Field(le=1024)] = 16
    priority_exponent: Share = 0.0
    importance_exponent: Share = 0.4
    first_priority: Literal["largest", "actor"] = "largest"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.min_size > self.capacity:
            raise ValueError(f"replay.min_size ({self.min_size:,}) exceeds replay.capacity ({self.capacity:,})")
        if (self.shards or 1) * self.chunk_steps > self.capacity:
            raise ValueError(
                f"replay.capacity ({self.capacity:,}) is less than replay.chunk_steps ({self.chunk_steps}) "
                f"for each of replay.shards ({self.shards or 1})"
            )
        return self


class LearnerConfig(Section):
    network: str = "nature"
    network_kwargs: dict[str, Any] = {}
    dueling: bool = False
    loss: str = "huber"
    double: bool = False
    advantage: ShareBelowOne = 0.0
    gamma: Share = 0.99
    n_step: Annotated[PositiveCount, Field(le=256)] = 1
    gamma_start: ShareBelowOne | None = None
    n_step_start: Annotated[PositiveCount, Field(le=256)] | None = None
    anneal_steps: PositiveCount = 400_000
    batch_size: Annotated[PositiveCount, Field(le=65_536)] = 32
    optimiser: Literal["adam", "rmsprop", "sgd"] = "adam"
    learning_rate: Positive = 1e-4
    optimiser_epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 0.0
    target_period_updates: PositiveCount = 2000
    late_updates: PositiveCount = 62_500
    n_step_late: Annotated[PositiveCount, Field(le=256)] | None = None
    learning_rate_late: Positive | None = None
    target_period_updates_late: PositiveCount | None = None
    weight_average_late: ShareBelowOne | None = None
    publish_period_updates: PositiveCount = 25
    weight_average: ShareBelowOne = 0.0
    prefetch_batches: Annotated[PositiveCount, Field(le=256)] = 8
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    cuda_graph: bool | None = None
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    threads: Annotated[PositiveCount, Field(le=256)] | None = None

    @model_validator(mode="after")
    def _can_anneal(self) -> Self:
        if self.gamma == 1 and self.gamma_start is not None:
            raise ValueError("learner.gamma_start needs a learner.gamma below 1, since 1 - gamma moves geometrically")
        return self

    @property
    def longest_n_step(self) -> int:
        return max(self.n_step, self.n_step_start or 1, self.n_step_late or 1)

    def value_after(self, name: str, updates: int) -> float:
        """What one of the settings with a late value is, after this many updates."""
        late = getattr(self, f"{name}_late") if updates >= self.late_updates else None
        return getattr(self, name) if late is None else late

    def target_copies_after(self, updates: int) -> int:
        early = min(updates, self.late_updates) if self.target_period_updates_late else updates
        return early // self.target_period_updates + (updates - early) // (self.target_period_updates_late or 1)

    @property
    def runs_users_code(self) -> bool:
        return is_name(self.network) or is_name(self.loss)


class RoundsConfig(Section):
    """The three dials. With neither `steps` nor `episodes` there are no rounds: the stages overlap, as in DQN."""

    steps: PositiveCount | None = None
    episodes: PositiveCount | None = None
    fits: PositiveCount = 1
    updates: PositiveCount = 1
    reset: bool = False
    tolerance: NonNegative = 0.0

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if self.steps and self.episodes:
            raise ValueError("Give rounds.steps or rounds.episodes, not both")
        return self

    @property
    def on(self) -> bool:
        return bool(self.steps or self.episodes)


class BudgetConfig(Section):
    steps: PositiveCount | None = None
    episodes: PositiveCount | None = None
    minutes: Positive | None = None
    target_score: float | None = None


class CheckpointConfig(Section):
    every_seconds: Positive = 60.0


class EvaluationConfig(Section):
    every_steps: PositiveCount | None = None
    episodes: Annotated[PositiveCount, Field(le=10_000)] = 10


class RuntimeConfig(Section):
    in_process: bool = False
    dashboard: bool = True
    metrics_every_seconds: Positive = 3.0
    timeout_seconds: Annotated[float, Field(ge=1, le=1e6)] = 60.0
    max_restarts: Count = 9
    node_wait_minutes: Positive = 30.0


class Config(Section):
    preset: str = ""
    seed: Count = 0
    env: EnvConfig = EnvConfig()
    actors: ActorsConfig = ActorsConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    replay: ReplayConfig = ReplayConfig()
    learner: LearnerConfig = LearnerConfig()
    rounds: RoundsConfig = RoundsConfig()
    budget: BudgetConfig = BudgetConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    def with_actors(self, count: int) -> Config:
        return self.replace(actors=self.actors.replace(count=count))

    @property
    def code_names(self) -> list[str]:
        """The settings that may name a user's own code."""
        return [self.env.id, *(wrapper.name for wrapper in self.env.wrappers), self.learner.network, self.learner.loss]

    @property
    def grant_ticks(self) -> int:
        """The ticks that an actor plays between calls to the replay."""
        if self.rounds.episodes:
            return 1
        usual = max(self.replay.chunk_steps, -(-128 // self.actors.envs))
        share_of_round = -(-(self.rounds.steps or 2**63) // (self.actors.envs * 2 * (self.actors.count or 1)))
        return min(usual, share_of_round)
