import numpy as np
import pytest
import torch

from distrl.replay.priorities import SumTree


@pytest.mark.parametrize("places", [1, 2, 7, 64, 100])
def test_places_are_drawn_in_proportion_to_their_latest_priorities(places, monkeypatch):
    monkeypatch.setattr("distrl.replay.priorities._MOST_ROOTS", 4)  # for up to two levels below them
    rng, tree, expected = (
        np.random.default_rng(places),
        SumTree(places, torch.device("cpu")),
        np.zeros(places),
    )
    for _ in range(20):
        changed = rng.permutation(places)[: rng.integers(1, places + 1)]
        expected[changed] = rng.exponential(size=len(changed)) * ((changed == 0) | (changed % 3 > 0))
        tree.set(torch.tensor(changed), torch.tensor(expected[changed]))
    shares = np.bincount(tree.draw(torch.tensor(rng.random(200_000))), minlength=places) / 200_000
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.004)
    assert not shares[expected == 0].any()


def test_a_large_tree_finds_the_places_that_a_running_sum_does():
    rng, tree, expected = np.random.default_rng(0), SumTree(100_000, torch.device("cpu")), np.zeros(100_000)
    tree.set(torch.arange(100_000), torch.full((100_000,), 9.0, dtype=torch.float64))
    places, priorities = rng.integers(100_000, size=300_000), rng.exponential(size=300_000)
    tree.set(torch.tensor(places), torch.tensor(priorities))
    np.maximum.at(expected, places, priorities)
    expected[expected == 0] = 9
    uniform = rng.random(1000)
    found = expected.cumsum().searchsorted(uniform * expected.sum())
    np.testing.assert_array_equal(tree.draw(torch.tensor(uniform)), found)
