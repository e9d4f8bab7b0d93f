import concurrent.futures

import numpy as np
import scripted
from helpers import Direct, config_of, serve, shards_of

from qfleet.actors.actor import Actor
from qfleet.common.messages import Notice, Published
from qfleet.replay_server.client import Writer


class Forced:
    """A Q-function whose weights name its action."""

    def load(self, arrays):
        self.action = arrays["action"]

    def q_values(self, observations):
        return np.tile(np.eye(4, dtype=np.float32)[self.action], (len(observations), 1))


class SlowBroadcast:
    def __init__(self):
        self.reply = concurrent.futures.Future()

    def fetch(self, ticket):
        return self.reply


def test_play_goes_on_while_weights_are_fetched_and_stops_when_credit_ends():
    exploration = {"epsilon_start": 0, "epsilon_end": 0}
    config = config_of(env={"id": "scripted:Scripted"}, actors={"envs": 2}, exploration=exploration)
    (shard,), broadcast = shards_of(config), SlowBroadcast()
    actor = Actor(config, 0, Forced(), Writer([Direct(shard)]), broadcast)
    assert not actor.step()

    serve(shard, notice=Notice(ticks=300, weights=Published(7, "ticket")))
    scripted.LOG.clear()
    assert all(actor.step() for _ in range(100))
    assert {row["action"] for row in scripted.LOG} == {0, 1, 2, 3}

    broadcast.reply.set_result({"action": 2})
    scripted.LOG.clear()
    assert [actor.step() for _ in range(201)] == [True] * 200 + [False]
    assert {row["action"] for row in scripted.LOG} == {2}
    assert actor.report()["weights_version"] == 7
