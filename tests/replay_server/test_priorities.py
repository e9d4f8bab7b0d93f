import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qfleet.replay_server.priorities import SumTree

PRIORITY = st.one_of(st.just(0.0), st.floats(-6, 6).map(lambda power: 10**power))


@given(capacity=st.integers(1, 70), rounds=st.lists(st.lists(st.tuples(st.integers(0, 69), PRIORITY), min_size=1)))
def test_the_tree_never_finds_an_empty_slot(capacity, rounds):
    tree, plain = SumTree(capacity), np.zeros(capacity)
    for changes in rounds:
        slots = np.array([slot % capacity for slot, _ in changes])
        tree.set(slots, np.array([priority for _, priority in changes]))
        for slot, (_, priority) in zip(slots, changes, strict=True):
            plain[slot] = priority
        assert tree.total == pytest.approx(plain.sum(), rel=1e-12)
        if tree.total:
            found = tree.find(np.append(np.linspace(0, tree.total, 2000), np.nextafter(tree.total, np.inf)))
            assert (plain[found] > 0).all()
            np.testing.assert_allclose(np.bincount(found, minlength=capacity) / 2001, plain / plain.sum(), atol=2e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_bad_priority_is_refused_and_changes_nothing(bad):
    tree = SumTree(4)
    with pytest.raises(ValueError, match="finite"):
        tree.set(np.array([0, 1]), np.array([1.0, bad]))
    assert tree.total == 0
