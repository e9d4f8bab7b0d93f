"""The actor: plays as many ticks as it is granted, and sends the chunks to the replay."""

from typing import Any

import numpy as np

from qfleet.actors import exploration
from qfleet.actors.chunker import Chunker
from qfleet.actors.envs import make_envs
from qfleet.actors.envs.base import Scoreboard
from qfleet.common import seeds
from qfleet.common.config import Config
from qfleet.common.messages import Broadcast, Chunk, Game, ReplayWriter, Reply
from qfleet.common.qfunction import QFunction
from qfleet.common.returns import ReturnRule

NO_WEIGHTS = -1


class Actor:
    """Until its first weights arrive, which is when learning starts, it plays at random."""

    def __init__(self, config: Config, index: int, q: QFunction, replay: ReplayWriter, broadcast: Broadcast) -> None:
        self._config, self._q, self._replay, self._broadcast = config, q, replay, broadcast
        count, actors = config.actors.envs, config.actors.count or 1
        self._rng = seeds.stream(config.seed, "actor", index)
        self._envs = make_envs(config.env, count, self._rng)
        self._rungs = index + actors * np.arange(count)  # interleaved, so that each actor spans the whole ladder
        self._all_envs = actors * count
        sets_priorities = config.replay.priority_exponent > 0 and config.replay.first_priority == "actor"
        self._chunker = Chunker(
            self._envs.task,
            self._envs.observations,
            config.replay.chunk_steps,
            ReturnRule.of(config),
            (lambda observation: float(self._q_values(observation[None]).max())) if sets_priorities else None,
        )
        self._scoreboard = Scoreboard(count)
        self._outbox: list[Chunk] = []
        self._games: list[Game] = []
        self._epsilons = np.ones(count)
        self._fetch: Reply | None = None
        self._version = self._fetched_version = NO_WEIGHTS
        self._credit_ticks = self._ticks_since_call = self._run_steps = self._steps = 0

    def step(self) -> bool:
        """Play one tick if there is credit for it. Returns whether there was."""
        self._receive()
        if not self._replay.busy and (self._credit_ticks == 0 or self._ticks_since_call >= self._config.grant_ticks):
            # Two grants in hand let it play on while the next call is under way.
            self._replay.send(self._outbox, 2 * self._config.grant_ticks - self._credit_ticks, self._fetched_version)
            self._outbox, self._ticks_since_call = [], 0
            self._receive()
        if self._credit_ticks == 0:
            return False
        self._play()
        return True

    def _receive(self) -> None:
        grant = self._replay.receive()
        if grant:
            self._credit_ticks += grant.ticks
            self._run_steps = max(self._run_steps, grant.steps)
            if grant.weights and self._fetch is None:
                self._fetched_version, self._fetch = grant.weights.version, self._broadcast.fetch(grant.weights.ticket)
            self._set_epsilons()
        if self._fetch and self._fetch.done():
            arrays, self._fetch = self._fetch.result(), None
            if arrays is not None:
                self._q.load(arrays)
                self._version = self._fetched_version
                self._set_epsilons()

    def _set_epsilons(self) -> None:
        if self._version != NO_WEIGHTS:
            self._epsilons = exploration.epsilons(
                self._config.exploration, self._run_steps, self._config.replay.min_size, self._rungs, self._all_envs
            )

    def _q_values(self, observations: np.ndarray) -> np.ndarray:
        if self._version == NO_WEIGHTS:
            return np.zeros((len(observations), self._envs.task.actions), np.float32)
        return self._q.q_values(observations)

    def _play(self) -> None:
        q_values = self._q_values(self._envs.observations)
        actions = exploration.epsilon_greedy(q_values, self._epsilons, self._rng)
        outcome = self._envs.step(actions)
        self._outbox += self._chunker.add(q_values, actions, outcome, self._envs.observations)
        self._steps += len(actions)
        self._credit_ticks -= 1
        self._ticks_since_call += 1
        for _, score, length, cut in self._scoreboard.record(outcome):
            self._games.append(Game(score, length, cut, self._steps))

    def flush(self) -> None:
        """Queue the steps of unfinished chunks for the replay, as at the end of a run."""
        self._outbox += self._chunker.flush()

    def report(self) -> dict[str, Any]:
        """Counters, and the games that ended since the last report."""
        games, self._games = self._games, []
        epsilon = float(self._epsilons.mean())
        return {"steps": self._steps, "games": games, "weights_version": max(self._version, 0), "epsilon": epsilon}

    def close(self) -> None:
        self._envs.close()
