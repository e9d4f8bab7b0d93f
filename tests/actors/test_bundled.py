import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import config_of

from qfleet.actors.envs import car_on_hill, keepaway
from qfleet.actors.envs import keepaway_play as game
from qfleet.actors.evaluation import play_games


@pytest.mark.parametrize("name", ["keepaway", "car_on_hill"])
def test_a_bundled_task_keeps_to_gymnasiums_interface_and_renders(name):
    env = gym.make(name, render_mode="rgb_array")
    check_env(env.unwrapped)
    env.reset(seed=0)
    before = env.render()
    for _ in range(3):
        env.step(1)
    assert before.dtype == np.uint8 and (env.render() != before).any()
    with pytest.raises(ValueError, match="action should be"):
        env.unwrapped.step(3)


@pytest.mark.parametrize(
    ("typed", "name"), [("Keepaway", "keepaway"), ("car-on-the-hill", "car_on_hill"), ("CarOnHill", "car_on_hill")]
)
def test_other_spellings_are_understood(typed, name):
    assert config_of(env={"id": typed}).env.id == name


def test_the_scripted_keeper_holds_half_as_long_again_as_the_others():
    env = config_of(env={"id": "keepaway"}).env
    seconds = {
        name: np.mean([played.score for played in play_games(keeper, env, 1000, 0, seed=0)])
        for name, keeper in keepaway.KEEPERS.items()
    }
    assert seconds["scripted"] >= 1.5 * max(seconds["random"], seconds["hold"])


def test_keepaways_features_are_the_published_distances_and_angles():
    world = np.zeros((6, 3), complex)
    world[:, game.PLACE] = [3 + 8j, -3 + 4j, 3 + 4j, 3 - 8j, 4j, 3.5 + 4j]  # the third keeper has the ball
    due = [5, 4, 6, 3, 12, np.hypot(3, 8), 5, 4, np.hypot(3, 8), 5, 3, 90, 0]
    np.testing.assert_allclose(game.features(world, np.full(13, 999.0)), due, atol=1e-5)


def test_keepaways_rewards_add_up_to_the_time_and_its_limit_truncates():
    env, endings = gym.make("keepaway", max_seconds=4), set()
    for seed in range(30):
        observation, seconds, terminated, truncated = env.reset(seed=seed)[0], 0.0, False, False
        while not (terminated or truncated):
            assert seconds < 4 + 1e-9 and observation in env.observation_space
            observation, reward, terminated, truncated, _ = env.step(
                int(keepaway.KEEPERS["scripted"](observation[None]).argmax())
            )
            seconds += reward
        assert seconds == pytest.approx(env.unwrapped.checkpoint_state()["cycles"] / 10) and (
            terminated or seconds > 3.99
        )
        endings.add((terminated, truncated))
    assert endings == {(True, False), (False, True)}


@pytest.mark.parametrize("action", [1, 2])
def test_an_unopposed_pass_reaches_the_chosen_team_mate(action):
    for seed in range(20):
        world = np.zeros((6, 3), complex)
        world[:, game.PLACE], world[:, game.HEADING] = [-3, -3 + 3j, 1 - 1j, 900, 900j, -2.5], 1
        cycles, _, ended = game.play(world, 0, action, np.random.default_rng(seed))
        assert not ended and cycles < 12
        assert np.abs(world[:3, game.PLACE] - world[game.BALL, game.PLACE]).argmin() == action


def test_the_car_cannot_climb_without_backing_up():
    def outcome(policy):
        env = gym.make("car_on_hill")
        env.reset()
        steps = 0
        while True:
            _, reward, terminated, truncated, _ = env.step(policy(steps))
            steps += 1
            if terminated or truncated:
                return reward, truncated

    assert outcome(lambda step: 1) == (0, True)
    assert (1, False) in [
        outcome(lambda step, a=a, b=b: int(not a <= step < b)) for a in range(9) for b in range(a, 16)
    ]


def test_the_cars_energy_changes_by_the_work_of_its_force():
    def energy(position, speed):
        height = position**2 + position if position < 0 else position / np.sqrt(1 + 5 * position**2)
        slope = 2 * position + 1 if position < 0 else (1 + 5 * position**2) ** -1.5
        return 9.81 * height + speed**2 * (1 + slope**2) / 2

    for position, speed in np.random.default_rng(0).uniform([-0.9, -2], [0.9, 2], (200, 2)):
        later, faster, _ = car_on_hill.move(position, speed, 1)
        assert energy(later, faster) - energy(position, speed) == pytest.approx(4 * (later - position), abs=0.03)
