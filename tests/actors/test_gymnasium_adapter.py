import gymnasium as gym
import numpy as np
import pytest
import scripted
from helpers import envs_of

from qfleet.common.errors import UsageError


def test_wrappers_apply_in_order_with_their_arguments():
    wrappers = [
        lambda env: gym.wrappers.ResizeObservation(env, (20, 20)),
        {"name": "gymnasium.wrappers:GrayscaleObservation", "kwargs": {"keep_dim": True}},
        "gymnasium.wrappers:RecordEpisodeStatistics",
    ]
    task = envs_of(id="scripted:Spaces", kwargs={"name": "colour"}, wrappers=wrappers, stack=2).task
    assert (task.shape, task.images, task.frame_bytes) == ((2, 20, 20, 1), True, 400)


@pytest.mark.parametrize(("max_steps", "length"), [(None, 200), (7, 7), (300, 300)])
def test_max_steps_replaces_a_registered_time_limit(max_steps, length):
    envs = envs_of(id="MountainCar-v0", max_steps=max_steps)
    assert [step for step in range(1, 301) if len(envs.step(np.ones(1, np.int64)).ended)][0] == length  # noqa: RUF015


@pytest.mark.parametrize("name", ["scripted:Chain", "scripted:ScriptedChain-v0", scripted.Chain])
def test_a_users_environment_is_named_by_class_or_by_id(name):
    task = envs_of(id=name).task
    assert (task.actions, task.first_action, task.observations) == (2, -1, gym.spaces.Discrete(4, start=10))


def test_a_stack_of_vectors_is_not_an_image():
    assert not envs_of(id="scripted:Spaces", kwargs={"name": "ram"}, stack=3).task.images


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda env: gym.wrappers.TransformReward(env, lambda _: np.nan), "reward"),
        (lambda env: gym.wrappers.TransformReward(env, lambda _: 1e300), "reward"),
        (lambda env: gym.wrappers.TransformObservation(env, lambda o: o * np.inf, None), "observation"),
    ],
)
def test_numbers_that_are_not_finite_are_put_down_to_the_environment(wrap, message):
    with pytest.raises(ValueError, match=f"CartPole-v1 returned an? {message}"):
        envs_of(id="CartPole-v1", wrappers=[wrap]).step(np.zeros(1, np.int64))


def test_a_factory_must_make_a_new_environment_each_time():
    env = scripted.Chain()
    with pytest.raises(UsageError, match="same environment"):
        envs_of(2, id=lambda: env)
