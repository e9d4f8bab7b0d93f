import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import config_of, reader_of, serve, shards_of, writer_of
from hypothesis import given
from hypothesis import strategies as st

from qfleet.common.messages import Chunk, Notice


def replay(**settings):
    return shards_of(config_of(replay={"min_size": 1, "chunk_steps": 1, "priority_exponent": 1.0} | settings))


def numbered(numbers, errors=None):
    """Chunks of one transition, whose only byte is its number."""
    return [Chunk(bytes([n]), 1, None if errors is None else errors[n : n + 1]) for n in numbers]


def draw(reader, count):
    reader.request(0, Notice())
    reader.receive()
    reader.request(count, Notice())
    samples = reader.receive()
    return samples.data[samples.starts], samples


@pytest.mark.parametrize("exponent", [0.0, 0.6])
@pytest.mark.parametrize("sizes", [[60], [5, 55], [30, 0, 1, 29]])
def test_many_shards_sample_as_one_buffer(sizes, exponent):
    shards = replay(shards=len(sizes), capacity=400, priority_exponent=exponent)
    errors = np.geomspace(0.01, 10, 60).astype(np.float32)
    for shard, numbers in zip(shards, np.split(np.arange(60), np.cumsum(sizes)[:-1]), strict=True):
        shard.insert(numbered(numbers, errors), 0, 0)
    due = (errors.astype(float) + 1e-3) ** exponent
    due /= due.sum()
    found, samples = draw(reader_of(shards), 100_000)
    np.testing.assert_allclose(samples.probabilities, due[found], rtol=1e-6)
    for part in (found, found[:20_000]):  # any batch cut from the request is as good as the whole
        counts = np.bincount(part, minlength=60)
        assert (np.abs(counts - len(part) * due) < 4.5 * np.sqrt(len(part) * due)).all()


def test_probabilities_are_those_really_used_when_a_shards_mass_has_changed():
    shards = replay(shards=2, capacity=20)
    reader = reader_of(shards)
    shards[0].insert(numbered([0]), 0, 0)
    shards[1].insert(numbered([1]), 0, 0)
    draw(reader, 1)
    shards[1].insert(numbered([2, 3, 4]), 0, 0)
    reader.request(40_000, Notice())
    samples = reader.receive()
    found = samples.data[samples.starts]
    np.testing.assert_allclose(samples.probabilities, (np.bincount(found) / len(found))[found], atol=0.01)


def test_new_priorities_reach_the_right_shard_and_a_new_step_takes_the_largest_of_all():
    shards = replay(shards=2, capacity=20)
    reader = reader_of(shards)
    shards[0].insert(numbered([0]), 0, 0)
    shards[1].insert(numbered([1]), 0, 0)
    found, samples = draw(reader, 50)
    reader.reprioritise(samples.ids, np.where(found == 0, -7.999, 1.999))
    draw(reader, 1)
    shards[1].insert(numbered([2]), 0, 0)
    found, samples = draw(reader, 500)
    np.testing.assert_allclose(samples.probabilities, np.array([8, 2, 8])[found] / 18)


@pytest.mark.parametrize("event", ["eviction", "restart"])
def test_a_late_priority_only_moves_the_dropped_counter(event):
    (shard,) = replay(capacity=4)
    shard.insert(numbered(range(4)), 0, 0)
    stale = serve(shard, 4)[0].ids
    if event == "restart":
        (shard,) = replay(capacity=4)
    shard.insert(numbered(range(4, 8)), 0, 0)
    before = serve(shard)[1]
    assert serve(shard, ids=stale, errors=np.full(4, 1000.0))[1] == before
    assert shard.report()["dropped_updates"] == 4


def test_writers_fill_shards_evenly_so_the_oldest_steps_go_first():
    shards = replay(shards=3, capacity=61)
    writer = writer_of(shards, first_shard=5)
    for start in range(0, 240, 4):
        for numbers in ([start], [], range(start + 1, start + 4)):
            writer.send(numbered(numbers), 0, 0)
            writer.receive()
    assert sum(shard.report()["size"] for shard in shards) == 61
    found, _ = draw(reader_of(shards), 5000)
    assert set(range(186, 240)) <= set(found) <= set(range(172, 240))


@given(shards=st.integers(1, 5), allowed=st.lists(st.integers(0, 400), min_size=1), wanted=st.integers(1, 40))
def test_shards_hand_out_exactly_the_credit_that_the_learner_gave(shards, allowed, wanted):
    parts, granted = replay(shards=shards), 0
    reader = reader_of(parts)
    for ticks in sorted(allowed):
        reader.request(0, Notice(ticks))
        reader.receive()
        for shard in parts:
            while grant := shard.insert([], wanted, 0).ticks:
                assert 0 < grant <= wanted
                granted += grant
        assert granted == ticks


def test_memory_is_flat_once_full_and_is_what_the_shard_reports():
    rng = np.random.default_rng(0)

    def fill(shard):
        for _ in range(40):
            shard.insert([Chunk(rng.bytes(rng.integers(2000, 6000)), 16) for _ in range(32)], 0, 0)
        return tracemalloc.get_traced_memory()[0]

    fill(*replay(capacity=100))  # compiles the tree
    tracemalloc.start()
    try:
        (shard,) = replay(capacity=20_000)
        held = [fill(shard) for _ in range(6)]
    finally:
        tracemalloc.stop()
    assert max(held) < 1.04 * min(held)
    assert shard.report()["bytes"] == pytest.approx(held[-1], rel=0.02)


def test_a_shards_process_does_not_import_torch():
    code = "import sys, qfleet.runtime.ray_parts; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
