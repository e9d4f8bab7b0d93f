"""The learner with real actors and shards, stepped by hand."""

import numpy as np
import pytest
import torch
from helpers import Direct, config_of, envs_of, shards_of
from hypothesis import given, settings
from hypothesis import strategies as st
from small_runs import small_run

import qfleet
from qfleet.actors.actor import Actor
from qfleet.common.messages import Epoch
from qfleet.common.qfunction import NetworkQ, make_network
from qfleet.learner.learner import Learner
from qfleet.learner.limiter import window_steps
from qfleet.replay_server.client import Reader, Writer
from qfleet.runtime.in_process import LocalBroadcast


class Late:
    """A port whose replies take a few asks to arrive."""

    def __init__(self, shard, rng):
        self.port, self.rng = Direct(shard), rng

    def call(self, method, *args):
        self_rng, reply = self.rng, self.port.call(method, *args)

        class Reply:
            arrived = False

            def done(self):
                self.arrived = self.arrived or self_rng.random() < 0.3
                return self.arrived

            def result(self):
                assert self.arrived
                return reply.result()

        return Reply()


def assemble(port=Direct, **sections):
    sections["learner"] = {"network": "scripted:Constant", "device": "cpu"} | sections["learner"]
    config = config_of(env={"id": "scripted:Scripted", "kwargs": {"lengths": [23, 200]}}, **sections)
    task, ports = envs_of(id="scripted:Scripted").task, [port(shard) for shard in shards_of(config)]
    network = make_network(config.learner, task)
    learner = Learner(
        config, task, network, Reader(np.random.default_rng(0), config.grant_ticks), LocalBroadcast(), False
    )
    actors = [
        Actor(config, index, lambda: NetworkQ(make_network(config.learner, task)), Writer(index), LocalBroadcast())
        for index in range(config.actors.count or 1)
    ]
    for actor in actors:
        actor.meet(dict(enumerate(ports)))
        actor.join(1)
    learner.join(Epoch(1), dict(enumerate(ports)), {})
    return config, learner, actors


@settings(max_examples=25)
@given(
    actors=st.integers(1, 4),
    envs=st.sampled_from([1, 3, 16]),
    shards=st.integers(1, 4),
    chunk_steps=st.sampled_from([1, 16, 150]),
    n=st.sampled_from([1, 9]),
    ratio=st.sampled_from([0.3, 1.0, 2.5]),
    prefetch=st.sampled_from([1, 8]),
    learner_speed=st.sampled_from([0.1, 1.0]),
)
def test_the_ratio_holds_and_neither_side_stalls(actors, envs, shards, chunk_steps, n, ratio, prefetch, learner_speed):
    rng = np.random.default_rng(0)
    config, learner, players = assemble(
        lambda shard: Late(shard, rng),
        actors={"count": actors, "envs": envs},
        replay={"shards": shards, "chunk_steps": chunk_steps, "ratio": ratio, "min_size": 50},
        learner={"n_step": n, "batch_size": 64, "prefetch_batches": prefetch},
    )
    slack = window_steps(config) + config.grant_ticks * envs
    idle_rounds = steps = 0
    while steps < min(2 * slack, slack + 3000):
        worked = [actor.step() for actor in players] + [rng.random() < learner_speed and learner.step()]
        idle_rounds = 0 if any(worked) else idle_rounds + 1
        assert idle_rounds < 1000
        steps = sum(actor.report()["played"].steps for actor in players)
        paid_for = learner.update.updates * 64 / ratio
        assert paid_for <= max(0, steps - 50) <= paid_for + slack


@pytest.mark.parametrize("envs", [1, 5, 16])
def test_a_target_period_of_7_stays_7(envs):
    _, learner, (actor,) = assemble(
        actors={"envs": envs}, replay={"min_size": 20}, learner={"target_period_updates": 7, "learning_rate": 0.01}
    )
    copied_at, last = [], learner.update.target.values.clone()
    while learner.update.updates < 30:
        actor.step()
        learner.step()
        if not torch.equal(last, learner.update.target.values):
            copied_at.append(learner.update.updates)
            last = learner.update.target.values.clone()
            assert torch.equal(last, learner.update.online.values)
    assert copied_at == [7, 14, 21, 28]


@pytest.mark.parametrize(("late", "late_step"), [(None, 0.25), (0.9, 0.1), (0, 1)])
def test_acting_weights_are_a_running_average(late, late_step):
    averaging = {"publish_period_updates": 3, "weight_average": 0.75, "late_updates": 9, "weight_average_late": late}
    _, learner, (actor,) = assemble(replay={"min_size": 20}, learner=averaging | {"learning_rate": 0.1})
    due = learner.update.online.values.detach().numpy().copy()
    while learner.update.updates < 12:
        actor.step()
        if learner.step() and learner.update.updates % 3 == 0:
            step = 0.25 if learner.update.updates < 9 else late_step
            due += step * (learner.update.online.values.detach().numpy() - due)
    (arrays, updates), _ = learner.finish()
    assert updates == 12
    np.testing.assert_allclose(arrays["values"], due, rtol=1e-5)


def test_the_compact_network_begins_to_learn_from_q_of_zero():
    def largest_q(steps):
        run = small_run("pong", {"learner.learning_rate": 1e-9}, steps=steps)
        return np.abs(qfleet.load(run).q_values(np.full((4, 84, 84), 99, np.uint8))).max()

    assert largest_q(32) < 1e-5 and largest_q(2) > 1e-2
