import ale_py
import numpy as np
import pytest
from helpers import config_of, envs_of

from qfleet.actors.envs import make_env
from qfleet.common.errors import UsageError
from qfleet.results.reference import reference_scores

SPELLINGS = {
    "pong": ("pong", "noop"),
    "MsPacman": ("ms_pacman", "noop"),
    "ms_pacman": ("ms_pacman", "noop"),
    "Ms. Pac-Man": ("ms_pacman", "noop"),
    "ALE/Pong-v5": ("pong", "sticky"),
    "ale_py:ALE/Pong-v5": ("pong", "sticky"),
    "PongNoFrameskip-v4": ("pong", "noop"),
    "PongNoFrameskip-v0": ("pong", "sticky"),
    "PongDeterministic-v4": ("pong", "noop"),
    "Pong-v4": ("pong", "noop"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_100_steps_are_400_frames_in_every_spelling(spelling):
    env = config_of(env={"id": spelling}).env
    assert (env.id, env.protocol) == SPELLINGS[spelling]
    envs = envs_of(id=spelling)
    start = envs.info["frame_number"][0]
    for _ in range(100):
        envs.step(np.zeros(1, np.int64))
    assert envs.info["frame_number"][0] - start == 400


def test_gymnasiums_own_blackjack_is_not_the_atari_game():
    assert config_of(env={"id": "Blackjack-v1"}).env.protocol is None
    assert config_of(env={"id": "ALE/Blackjack-v5"}).env.id == "blackjack"


def test_an_id_and_a_protocol_may_not_disagree():
    with pytest.raises(UsageError, match="stands for the sticky protocol"):
        config_of(env={"id": "ALE/Pong-v5", "protocol": "noop"})


@pytest.mark.parametrize("game", reference_scores())
def test_all_57_games_play_under_both_protocols(game):
    for protocol, full in (("noop", False), ("sticky", True)):
        envs = envs_of(id=game, protocol=protocol, full_action_space=full)
        for action in range(envs.task.actions):
            outcome = envs.step(np.array([action]))
        assert outcome.reached.shape == (1, 4, 84, 84) and outcome.reached.any()
        assert 3 <= envs.task.actions <= 18
        assert envs.task.actions == (9 if game == "skiing" else 18) or not full  # ALE allows no FIRE in Skiing


def test_the_protocols_start_and_repeat_actions_as_published():
    def divergence(protocol):
        envs = envs_of(6, id="pong", protocol=protocol)
        starts = envs.info["episode_frame_number"].tolist()
        for step in range(40):
            envs.step(np.full(6, 2 + step % 2))
        return starts, len({stack.tobytes() for stack in envs.observations})

    starts, screens = divergence("sticky")
    assert starts == [0] * 6 and screens > 1
    starts, _ = divergence("noop")
    assert len(set(starts)) > 2 and max(starts) <= 30


@pytest.mark.parametrize(("game", "full"), [("breakout", False), ("freeway", False), ("bowling", True)])
def test_the_single_environment_gives_the_same_bytes_as_the_vector_one(game, full):
    env = {"id": game, "max_steps": 120, "full_action_space": full}
    envs, single = envs_of(**env), make_env(config_of(env=env).env)
    start = envs.info["episode_frame_number"][0]
    single.reset(seed=0)
    for _ in range(300):  # until it draws the same number of no-ops
        observation, info = single.reset()
        if info["episode_frame_number"] == start:
            break
    np.testing.assert_array_equal(observation, envs.observations[0])
    assert not observation[:3].any()
    for step, action in enumerate(np.random.default_rng(0).integers(envs.task.actions, size=120), 1):
        outcome = envs.step(np.array([action]))
        observation, reward, _, truncated, _ = single.step(action)
        np.testing.assert_array_equal(observation, outcome.reached[0])
        assert reward == outcome.rewards[0]
        assert truncated == bool(len(outcome.ended)) == (step == 120)


def test_the_single_environment_renders_in_colour_and_is_sticky_when_asked():
    env = make_env(config_of(env={"id": "ALE/Pong-v5"}).env, "rgb_array")
    env.reset(seed=0)
    assert env.render().shape == (210, 160, 3)
    assert isinstance(env.unwrapped, ale_py.AtariEnv)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25


def test_rewards_are_the_games_own():
    envs, rng = envs_of(id="ms_pacman"), np.random.default_rng(0)
    assert max(envs.step(rng.integers(9, size=1)).rewards[0] for _ in range(150)) == 10


def test_an_action_out_of_range_raises_where_ale_would_hang():
    with pytest.raises(ValueError, match="from 0 to 5"):
        envs_of(id="pong").step(np.array([6]))
