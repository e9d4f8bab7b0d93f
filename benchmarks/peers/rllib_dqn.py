"""RLlib's DQN, cut down to the same work: uniform replay, one step, and neither double Q nor a dueling head."""

from typing import Any

import ale_py
import gymnasium as gym
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

from benchmarks import workload as w
from qfleet.runtime.local_ray import local_ray

ENVS = 16


def make_env(_: Any) -> gym.Env:
    gym.register_envs(ale_py)
    return wrap_atari_for_new_api_stack(gym.make("PongNoFrameskip-v4"), dim=84, framestack=4)


def main(work: w.Workload) -> None:
    tune.register_env("pong", make_env)
    ticks = max(1, work.batch_size // (work.ratio * ENVS))
    convolutions = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]
    algorithm = (
        DQNConfig()
        .environment("pong")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=ENVS, rollout_fragment_length=ticks)
        .reporting(min_time_s_per_iteration=0.5, min_sample_timesteps_per_iteration=0)
        .rl_module(model_config=DefaultModelConfig(conv_filters=convolutions, head_fcnet_hiddens=[512]))
        .training(
            train_batch_size_per_learner=work.batch_size,
            training_intensity=work.ratio,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": w.CAPACITY},
            num_steps_sampled_before_learning_starts=w.WARM_UP_STEPS,
            target_network_update_freq=w.TARGET_PERIOD_UPDATES * work.batch_size // work.ratio,
            lr=w.LEARNING_RATE,
            epsilon=w.EPSILON,
            double_q=False,
            dueling=False,
            n_step=1,
        )
        .build_algo()
    )
    meter, steps, samples = w.Meter(work), 0, 0
    update = algorithm.learner_group.update

    def counted_update(**arguments: Any) -> Any:
        nonlocal samples
        samples += work.batch_size
        return update(**arguments)

    algorithm.learner_group.update = counted_update
    while meter.running(steps, samples):
        steps = int(algorithm.train()["num_env_steps_sampled_lifetime"])
    meter.report("ray", "fp32")


if __name__ == "__main__":
    with local_ray(200 * 2**20, dashboard=False):
        main(w.Workload.from_arguments())
