import numpy as np
import pytest

from distrl.replay.priorities import SumTree


@pytest.mark.parametrize("places", [1, 2, 7, 64, 100])
def test_places_are_drawn_in_proportion_to_their_latest_priorities(places):
    rng, tree, expected = np.random.default_rng(places), SumTree(places), np.zeros(places)
    for _ in range(20):
        changed = rng.permutation(places)[: rng.integers(1, places + 1)]
        expected[changed] = rng.exponential(size=len(changed)) * ((changed == 0) | (changed % 3 > 0))
        tree.set(changed, expected[changed])
    shares = np.bincount(tree.draw(rng, 200_000), minlength=places) / 200_000
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.004)
    assert not shares[expected == 0].any()
