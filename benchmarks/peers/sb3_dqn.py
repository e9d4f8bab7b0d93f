"""Stable-Baselines3's DQN with its own Atari wrappers, on several environments at once and with fused Adam."""

import ale_py
import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks import workload as w

ENVS = 16


def main(work: w.Workload) -> None:
    gym.register_envs(ale_py)
    ticks = max(1, work.batch_size // (work.ratio * ENVS))
    model = DQN(
        "CnnPolicy",
        VecFrameStack(make_atari_env("PongNoFrameskip-v4", ENVS, seed=0), 4),
        learning_rate=w.LEARNING_RATE,
        buffer_size=w.CAPACITY,
        learning_starts=w.WARM_UP_STEPS,
        batch_size=work.batch_size,
        train_freq=ticks,
        gradient_steps=ticks * ENVS * work.ratio // work.batch_size,
        target_update_interval=w.TARGET_PERIOD_UPDATES * work.batch_size // work.ratio,
        exploration_initial_eps=w.EPSILON,
        exploration_final_eps=w.EPSILON,
        policy_kwargs={"optimizer_kwargs": {"fused": True}},
        device=work.device,
    )
    meter = w.Meter(work)
    model.learn(10**9, lambda *_: meter.running(model.num_timesteps, model._n_updates * work.batch_size))
    meter.report("stable-baselines3", "fp32")


if __name__ == "__main__":
    main(w.Workload.from_arguments())
