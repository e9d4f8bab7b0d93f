"""A user's environment that takes its time."""

import time
from typing import Any

import gymnasium as gym


class Slow(gym.Wrapper):
    """CartPole, with 2 ms of computation a step."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        end = time.thread_time() + 0.002
        while time.thread_time() < end:
            pass
        return self.env.step(action)
