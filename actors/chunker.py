"""Turns the steps of many environments into chunks."""

from collections.abc import Callable

import numpy as np

from qfleet.actors.envs.base import Outcome
from qfleet.common import chunk
from qfleet.common.messages import Chunk
from qfleet.common.returns import ReturnRule, n_step_return
from qfleet.common.task import Task


class Chunker:
    """Holds each environment's latest steps until they fill a chunk and its look-ahead, or their game ends.

    Given `state_value`, which maps one observation to max Q, chunks come with TD errors for their first priorities.
    """

    MOMENT = ("_held", "_frames", "_actions", "_rewards", "_flags", "_values")

    def __init__(
        self,
        task: Task,
        observations: np.ndarray,
        chunk_steps: int,
        rule: ReturnRule,
        state_value: Callable[[np.ndarray], float] | None = None,
    ) -> None:
        envs, room = len(observations), chunk_steps + rule.n_step - 1
        self._task, self._chunk_steps, self._rule, self._state_value = task, chunk_steps, rule, state_value
        self._envs = np.arange(envs)
        self._held = np.zeros(envs, np.int64)
        self._frames = np.zeros((envs, task.stack + room, task.frame_bytes), np.uint8)
        self._actions = np.zeros((envs, room), np.uint16)
        self._rewards = np.zeros((envs, room), np.float32)
        self._flags = np.zeros((envs, room), np.uint8)
        self._values = np.zeros((envs, room, 2), np.float32)  # Q of the action taken, and max Q
        self._frames[:, : task.stack] = self._as_frames(observations)

    @property
    def steps_held(self) -> int:
        return int(self._held.sum())

    def _as_frames(self, observations: np.ndarray) -> np.ndarray:
        return observations.reshape(len(observations), self._task.stack, -1).view(np.uint8)

    def add(self, q_values: np.ndarray, actions: np.ndarray, outcome: Outcome, observations: np.ndarray) -> list[Chunk]:
        """Record a step of every environment; `observations` are those for the next. Returns the finished chunks."""
        envs, held, stack = self._envs, self._held, self._task.stack
        self._frames[envs, held + stack] = self._as_frames(outcome.reached)[:, -1]
        self._actions[envs, held] = actions
        self._rewards[envs, held] = outcome.rewards
        self._flags[envs, held] = outcome.flags
        if self._state_value:
            self._values[envs, held] = np.stack([q_values[envs, actions], q_values.max(1)], axis=1)
        held += 1
        chunks = []
        for env in outcome.ended:
            chunks += self._drain(env)
            self._frames[env, :stack] = self._as_frames(observations)[env]
        return chunks + [self._cut(env) for env in np.flatnonzero(held == self._actions.shape[1]).tolist()]

    def flush(self) -> list[Chunk]:
        """Every step still held. The last ones have a shorter look-ahead, and so shorter returns."""
        return [made for env in self._envs.tolist() for made in self._drain(env)]

    def _drain(self, env: int) -> list[Chunk]:
        return [self._cut(env) for _ in range(0, self._held[env], self._chunk_steps)]

    def _cut(self, env: int) -> Chunk:
        steps = int(self._held[env])
        length = min(steps, self._chunk_steps)
        frames = self._frames[env, : steps + self._task.stack]
        actions, rewards, flags = self._actions[env, :steps], self._rewards[env, :steps], self._flags[env, :steps]
        data = chunk.encode(length, actions, rewards, flags, frames, compress=self._task.images)
        errors = self._td_errors(env, length, steps)
        ends_game = bool(flags[length - 1] & (chunk.TERMINATED | chunk.TRUNCATED))
        for kept in (frames, actions, rewards, flags, self._values[env, :steps]):
            kept[: len(kept) - length] = kept[length:]
        self._held[env] -= length
        return Chunk(data, length, errors, ends_game)

    def _td_errors(self, env: int, length: int, steps: int) -> np.ndarray | None:
        if self._state_value is None:
            return None
        last = self._frames[env, steps : steps + self._task.stack].view(self._task.dtype).reshape(self._task.shape)
        best = [*self._values[env, :steps, 1], self._state_value(last)]
        errors = np.empty(length, np.float32)
        for step in range(length):
            total, discount, later = n_step_return(
                self._rewards[env, :steps], self._flags[env, :steps], step, self._rule
            )
            errors[step] = total + discount * best[later] - self._values[env, step, 0]
        return errors
