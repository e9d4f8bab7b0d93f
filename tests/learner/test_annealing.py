import numpy as np
import pytest
import scripted
from helpers import ATARI, config_of

import qfleet
from qfleet.common.returns import ReturnRule
from qfleet.merging import merge


def test_n_and_the_horizon_move_geometrically_and_then_stay():
    learner = {"n_step_start": 12, "n_step": 3, "gamma_start": 0.84, "anneal_steps": 800, "batch_size": 32}
    config = config_of(learner=learner, replay={"ratio": 4})
    found = [ReturnRule.of(config).at_update(config, update)[:2] for update in (0, 50, 100, 10**9)]
    np.testing.assert_allclose(found, [(12, 0.84), (6, 0.96), (3, 0.99), (3, 0.99)])


def test_each_update_is_given_the_returns_of_its_own_time(tmp_path):
    learner = {"n_step_start": 8, "n_step": 2, "gamma_start": 0.5, "gamma": 0.875, "anneal_steps": 400}
    learner |= {"late_updates": 61, "n_step_late": 9}
    settings = {
        "env.kwargs": {"lengths": [10_000], "rewards": [1]},
        "actors.envs": 1,
        "replay": {"min_size": 100, "ratio": 2},
        "learner": learner | {"batch_size": 16, "network_kwargs.log": str(tmp_path)},
    }
    code = {"network": scripted.Recording, "loss": scripted.recording_loss}
    quiet = {"in_process": True, "progress": False, "device": "cpu"}
    qfleet.train("scripted:Scripted", preset="control", settings=settings, steps=700, **code, **quiet)
    batches = scripted.read(tmp_path, "batches")[-75:]
    for update, n, gamma in ((0, 8, 0.5), (25, 4, 0.75), (50, 2, 0.875), (60, 2, 0.875), (61, 9, 0.875)):
        due = [[(1 - gamma**n) / (1 - gamma), gamma**n]] * 16
        np.testing.assert_allclose([row[2:4] for row in batches[update]], due, rtol=1e-5)


@pytest.mark.parametrize(
    ("given", "starts"),
    [
        ({}, (0.95, 10)),
        ({"learner.gamma": 0.9}, (None, 10)),
        ({"learner.n_step": 1}, (0.95, None)),
        ({"learner.n_step": 1, "learner.n_step_start": 4}, (0.95, 4)),
        ({"rounds.steps": 100}, (None, None)),
    ],
)
def test_a_gamma_or_n_that_is_asked_for_holds_from_the_start(given, starts):
    learner = merge("fast", given, ATARI).learner
    assert (learner.gamma_start, learner.n_step_start) == starts


LATE = {"n_step": 3, "learning_rate": 1.25e-4, "target_period_updates": 250, "weight_average": 0.99}


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({}, {}),
        ({"learner.n_step": 1}, {"n_step": None}),
        ({"learner.learning_rate": 1e-4}, {"learning_rate": None}),
        ({"learner.target_period_updates": 1000}, {"target_period_updates": None}),
        ({"learner.weight_average": 0}, {"weight_average": None}),
        ({"learner.learning_rate": 1e-4, "learner.learning_rate_late": 1e-5}, {"learning_rate": 1e-5}),
        ({"rounds.steps": 100}, dict.fromkeys(LATE)),
    ],
)
def test_a_value_that_is_asked_for_holds_to_the_end(given, changed):
    learner = merge("fast", given, ATARI).learner
    assert {name: getattr(learner, f"{name}_late") for name in LATE} == LATE | changed


def test_a_start_in_a_file_gives_way_to_a_later_gamma_or_n():
    file = {"learner": {"n_step_start": 8, "n_step": 4, "gamma_start": 0.5, "gamma": 0.9}, "env.max_steps": 20}
    quick = {"config": file, "steps": 20, "in_process": True, "device": "cpu", "progress": False}
    learner = qfleet.train("scripted:Chain", settings={"learner.n_step": 1}, **quick).config.learner
    assert (learner.gamma_start, learner.n_step_start) == (0.5, None)
    (run,) = qfleet.sweep("scripted:Chain", vary={"learner.gamma": [0.8]}, dry_run=True, **quick).runs
    assert run.settings["learner.n_step_start"] == 8 and "learner.gamma_start" not in run.settings


def test_gamma_is_not_annealed_to_one():
    assert merge("fast", {"learner.gamma": 1}, ATARI).learner.gamma_start is None
    with pytest.raises(qfleet.UsageError, match="gamma_start needs"):
        merge("fast", {"learner.gamma": 1, "learner.gamma_start": 0.9}, ATARI)
