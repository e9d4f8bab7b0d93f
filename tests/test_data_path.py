"""From a scripted environment, through chunks, a shard and the decoder, against a plain log of what happened."""

import msgpack
import numpy as np
import pytest
import scripted
from helpers import assert_transitions, config_of, envs_of, serve, shards_of
from hypothesis import given
from hypothesis import strategies as st

from qfleet.actors.chunker import Chunker
from qfleet.actors.envs import make_envs
from qfleet.common import chunk
from qfleet.common.messages import Samples
from qfleet.common.returns import ReturnRule
from qfleet.learner.batch import empty_batch
from qfleet.learner.decode import Decoder
from qfleet.learner.device_pipeline import Packed


def play(config, envs, ticks):
    chunker = Chunker(envs.task, envs.observations, config.replay.chunk_steps, ReturnRule.of(config))
    rng, chunks = np.random.default_rng(0), []
    for _ in range(ticks):
        actions = rng.integers(envs.task.actions, size=len(envs.observations))
        chunks += chunker.add(None, actions, envs.step(actions), envs.observations)
    return chunks + chunker.flush()


def every_sample(chunks):
    starts = np.cumsum([0] + [len(made.data) for made in chunks])[:-1].repeat([made.length for made in chunks])
    positions = np.concatenate([np.arange(made.length, dtype=np.uint16) for made in chunks])
    data = np.frombuffer(b"".join(made.data for made in chunks), np.uint8)
    return Samples(data, starts, positions, np.zeros((len(starts), 3), np.int64), np.ones(len(starts)))


def decode(config, task, samples):
    batch = empty_batch(task, len(samples))
    Decoder(task, ReturnRule.of(config), 0.0)(samples, batch)
    return batch


def transitions(ticks, n=1, env=None, **script):
    env = {"id": "scripted:Scripted", "stack": 4, "kwargs": script} | (env or {})
    config = config_of(env=env, learner={"n_step": n, "gamma": 0.5})
    envs = envs_of(**env)
    return scripted.describe(decode(config, envs.task, every_sample(play(config, envs, ticks))))


@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=4),
    endings=st.lists(st.sampled_from(["terminated", "truncated", "both"]), min_size=1, max_size=3),
    deaths=st.lists(st.integers(0, 20), max_size=3),
    chunk_steps=st.integers(1, 12),
    n=st.integers(1, 7),
    stack=st.integers(2, 5),
    count=st.integers(1, 3),
    ticks=st.integers(1, 70),
    capacity=st.integers(12, 150),
    clip=st.booleans(),
    life_ends=st.booleans(),
)
def test_every_step_is_stored_once_and_comes_back_as_it_happened(
    lengths, endings, deaths, chunk_steps, n, stack, count, ticks, capacity, clip, life_ends
):
    script = {"lengths": lengths, "endings": endings, "deaths": deaths, "rewards": [7, -0.5, 0, -3, 0.25]}
    env = {"id": "scripted:Scripted", "kwargs": script, "stack": stack}
    config = config_of(
        env=env | {"clip_rewards": clip, "life_loss_ends_return": life_ends},
        replay={"chunk_steps": chunk_steps, "capacity": capacity, "min_size": 1},
        learner={"n_step": n, "gamma": 0.9},
    )
    rule = {"stack": stack, "n": n, "gamma": 0.9, "clip": clip, "life_ends": life_ends}
    scripted.LOG.clear()
    envs = make_envs(config.env, count, np.random.default_rng(0))
    chunks = play(config, envs, ticks)
    samples = every_sample(chunks)
    rows = scripted.describe(decode(config, envs.task, samples))
    places = assert_transitions(rows, scripted.LOG, **rule)
    assert sorted(places) == sorted(row["place"] for row in scripted.LOG)

    (shard,) = shards_of(config)
    for start in range(0, len(chunks), 3):
        shard.insert(chunks[start : start + 3], 0, 0)
    drawn = serve(shard, 3000)[0]
    drawn = drawn[np.unique(drawn.ids[:, 2], return_index=True)[1]]
    assert scripted.describe(decode(config, envs.task, drawn)) == rows[-capacity:]

    packed = Packed.empty(envs.task, config.learner.replace(batch_size=len(samples)))
    packed.gaps.numpy()[:] = Decoder(envs.task, ReturnRule.of(config), 0.0)(samples, packed.batch)
    assert packed.batch.next_observations.shape[1] == min(n, stack)
    assert scripted.describe(packed.unpack()) == rows


def test_a_time_limit_bootstraps_from_its_own_last_observation():
    now, _, _, discount, later = transitions(8, env={"max_steps": 5}, lengths=[100])[4]
    assert now[-1][1:] == (0, 4)
    assert later[-1][1:] == (0, 5)
    assert discount == 0.5


@pytest.mark.parametrize("ending", ["terminated", "both"])
def test_a_true_end_does_not_bootstrap(ending):
    assert [row[3] for row in transitions(3, lengths=[3], endings=[ending])] == [0.5, 0.5, 0]


def test_autoreset_adds_no_transition():
    steps = [row[0][-1][1:] for row in transitions(14, lengths=[3, 4, 7])]
    assert steps == [(game, step) for game, length in enumerate([3, 4, 7]) for step in range(length)]


def test_n_step_returns_keep_the_tail_of_a_cut_game():
    tail = [row[2:4] for row in transitions(6, n=3, lengths=[6], endings=["truncated"])[-3:]]
    assert tail == [[1.75, 0.5**3], [1.5, 0.5**2], [1, 0.5]]


def test_a_larger_n_is_cut_to_the_look_ahead():
    env = {"id": "scripted:Scripted", "stack": 2, "kwargs": {"lengths": [99]}}
    config, envs = config_of(env=env, replay={"chunk_steps": 4}, learner={"n_step": 2}), envs_of(**env)
    first = play(config, envs, 20)[:1]
    reread = decode(config_of(learner={"n_step": 10, "gamma": 1}), envs.task, every_sample(first))
    assert reread.returns.tolist() == [5, 4, 3, 2]


@pytest.mark.parametrize("name", sorted(set(scripted.Spaces.SPACES) - {"sequence"}))
def test_every_kind_of_observation_comes_back_byte_for_byte(name):
    env = {"id": "scripted:Spaces", "kwargs": {"name": name}}
    config, envs = config_of(env=env), envs_of(**env)
    chunker, seen, chunks = Chunker(envs.task, envs.observations, 4, ReturnRule.of(config)), [envs.observations], []
    for _ in range(9):
        actions = np.zeros(1, np.int64)
        chunks += chunker.add(None, actions, envs.step(actions), envs.observations)
        seen.append(envs.observations)
    batch = decode(config, envs.task, every_sample(chunks + chunker.flush()))
    np.testing.assert_array_equal(batch.observations.numpy(), np.concatenate(seen[:-1]), strict=True)
    np.testing.assert_array_equal(batch.next_observations.numpy(), np.concatenate(seen[1:]), strict=True)


def test_atari_transitions_are_what_the_actor_saw():
    env = {"id": "breakout", "max_steps": 150}
    config, envs = config_of(env=env), envs_of(**env)
    chunker = Chunker(envs.task, envs.observations, 16, ReturnRule.of(config))
    rng, before, after, flags, chunks = np.random.default_rng(1), [], [], [], []
    for _ in range(900):
        before.append(envs.observations[0])
        actions = rng.integers(4, size=1)
        outcome = envs.step(actions)
        after.append(outcome.reached[0])
        flags.append(outcome.flags[0])
        chunks += chunker.add(None, actions, outcome, envs.observations)
    batch = decode(config, envs.task, every_sample(chunks + chunker.flush()))
    assert {chunk.TERMINATED, chunk.TRUNCATED, chunk.LIFE_LOST} <= set(flags)
    np.testing.assert_array_equal(batch.observations.numpy(), before)
    np.testing.assert_array_equal(batch.next_observations.numpy(), after)
    np.testing.assert_array_equal(batch.discounts == 0, np.array(flags) & (chunk.TERMINATED | chunk.LIFE_LOST) > 0)


@pytest.mark.parametrize("frame_bytes", [1, 100, 30_000])
def test_a_chunk_is_plain_msgpack_whatever_the_size_of_its_fields(frame_bytes):
    frames = np.random.default_rng(0).integers(256, size=(4, frame_bytes), dtype=np.uint8)
    steps = np.array([3, 65535, 0], np.uint16), np.array([1, -2, 0.5], np.float32), np.array([0, 4, 1], np.uint8)
    data = chunk.encode(2, *steps, frames, compress=False)
    *fields, optional = msgpack.unpackb(data)
    assert [field.tobytes() for field in chunk.fields(np.frombuffer(data, np.uint8))] == fields
    assert fields[1:] == [array.tobytes() for array in (*steps, frames)]
    assert optional == {}


def test_damaged_frames_are_refused():
    env = {"id": "scripted:Scripted"}
    config, envs = config_of(env=env), envs_of(**env)
    (made,) = play(config, envs, 5)
    fields = msgpack.unpackb(made.data)
    fields[4] = fields[4][:9]
    with pytest.raises(ValueError, match="damaged"):
        decode(config, envs.task, every_sample([made._replace(data=msgpack.packb(fields))]))


def test_actors_first_priorities_are_n_step_td_errors():
    env = {"id": "scripted:Scripted", "kwargs": {"lengths": [7, 3], "endings": ["truncated", "terminated"]}}
    config, envs = config_of(env=env, learner={"n_step": 2, "gamma": 0.5}), envs_of(**env)

    def q_values(observations):
        return np.array([[scripted.spelt(image)[2], -1.0, 0, 0] for image in observations], np.float32)

    chunker = Chunker(envs.task, envs.observations, 4, ReturnRule.of(config), lambda seen: q_values([seen]).max())
    chunks, actions = [], np.ones(1, np.int64)
    for _ in range(10):
        values = q_values(envs.observations)
        chunks += chunker.add(values, actions, envs.step(actions), envs.observations)
    batch = decode(config, envs.task, every_sample(chunks))
    due = batch.returns.numpy() + batch.discounts.numpy() * q_values(batch.next_observations.numpy()).max(1) + 1
    np.testing.assert_allclose(np.concatenate([made.errors for made in chunks]), due)
