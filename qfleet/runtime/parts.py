"""The parts of a run: how each role is put together, and the host that a transport keeps it in."""

import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from qfleet.common import seeds
from qfleet.common.config import Config
from qfleet.common.errors import blame
from qfleet.common.messages import Broadcast, Port
from qfleet.common.task import Task
from qfleet.replay_server.client import Reader, Writer
from qfleet.replay_server.shard import Shard


class Part(NamedTuple):
    role: Literal["actor", "replay", "learner"]
    number: int = 0

    def __str__(self) -> str:
        return self.role if self.role == "learner" else f"{self.role}-{self.number}"


LEARNER = Part("learner")


class Report(NamedTuple):
    part: Part
    busy_seconds: float
    facts: dict[str, Any]


def parts_of(config: Config) -> list[Part]:
    """Shards come first, since the others are handed them."""
    shards = [Part("replay", number) for number in range(config.replay.shards or 1)]
    return [*shards, LEARNER, *(Part("actor", number) for number in range(config.actors.count or 1))]


def _build(part: Part, config: Config, task: Task, shards: Sequence[Port], broadcast: Broadcast) -> Any:
    if part.role == "replay":
        return Shard(config.replay, part.number, config.seed, config.grant_ticks)

    # Imported here, so that a shard's process never loads torch.
    import torch

    from qfleet.actors.actor import Actor
    from qfleet.common.qfunction import make_network, make_q
    from qfleet.learner.learner import Learner
    from qfleet.learner.rounds import RoundLearner
    from qfleet.learner.update import choose_device

    own_process = not config.runtime.in_process
    if part.role == "actor":
        if own_process:
            torch.set_num_threads(max(1, int(config.actors.cpus)))
        return Actor(config, part.number, make_q(config, task, for_speed=True), Writer(shards, part.number), broadcast)
    rng = seeds.stream(config.seed, "learner")
    network_seed, dropout_seed = int(rng.integers(2**63)), int(rng.integers(2**63))
    torch.set_num_threads(config.learner.threads or 1)
    on_gpu = choose_device(config.learner.device).type == "cuda"
    (torch if on_gpu else torch.default_generator).manual_seed(dropout_seed)
    if config.rounds.on:
        return RoundLearner(config, task, Reader(shards, rng), broadcast)
    network = make_network(config.learner, task, network_seed)
    return Learner(config, task, network, Reader(shards, rng), broadcast, threaded=own_process)


class Host:
    """Holds one role, times its work, and puts the part's name on whatever it raises."""

    def __init__(self, part: Part, config: Config, task: Task, shards: Sequence[Port], broadcast: Broadcast) -> None:
        self.part, self._name = part, str(part)
        self._busy_seconds = 0.0
        with blame(self._name):
            self.role = _build(part, config, task, shards, broadcast)

    def call(self, method: str, *args: Any) -> Any:
        with blame(self._name):
            return getattr(self.role, method)(*args)

    def turn(self) -> bool:
        """Give the role one step. Returns whether it had work."""
        began = time.perf_counter()
        worked = self.call("step")
        if worked:
            self._busy_seconds += time.perf_counter() - began
        return worked

    def report(self) -> Report:
        return Report(self.part, self._busy_seconds, self.call("report"))
