from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from builders import random_fragment
from ranks import transitions

from distrl.core.rank_batches import AFTER_GAP
from distrl.core.specs import ArraySpec
from distrl.replay.blocks import ReplayBlocks
from distrl.replay.buffer import FIRST, HOST, OPEN, STEP, UNKNOWN, ReplayBuffer
from distrl.replay.resharding import Resharding


def empty_buffer(capacity):
    return ReplayBuffer(
        capacity, {"obs": ArraySpec((4,), "float32")}, {"reward": ArraySpec((), "float32")}, HOST
    )


def stored(seed, envs, is_endless):
    """A buffer that has been overwritten, as one block."""
    rng, buffer = np.random.default_rng(seed), empty_buffer(200 + seed)
    for _ in range(30):
        fragment = random_fragment(rng, 8, envs)
        if is_endless:
            fragment["terminated"][:] = fragment["truncated"][:] = False
        buffer.add(fragment)
    return ReplayBlocks(buffer).block(0)


def divided(old, ranks, capacity):
    spans = np.array([(one["row"][0], one["row"][-1] + 1) for one in old])
    resharding = Resharding(spans, list(enumerate(old)), ranks, capacity)
    parts = [resharding.parts(share, block) for share, block in enumerate(old)]
    return resharding, [[one[rank] for one in parts if rank in one] for rank in range(ranks)]


@pytest.mark.parametrize(("before", "after"), [(1, 2), (1, 5), (3, 1), (2, 3), (4, 2)])
@pytest.mark.parametrize(("envs", "is_endless"), [(3, False), (1, True)])
def test_every_step_is_in_one_of_the_new_even_shares_with_its_priority(before, after, envs, is_endless):
    old = [stored(seed, envs, is_endless) for seed in range(before)]
    resharding, new = divided(old, after, 1000)
    found = Counter(step for blocks in new for step in transitions(blocks))
    assert found == Counter(step for block in old for step in transitions([block]))
    assert np.ptp(resharding.sizes) <= 2
    priorities = resharding.by_rank([one["obs"][:, 0] for one in old])
    for blocks, own, head in zip(new, priorities, resharding.heads, strict=True):
        rows, values = (np.concatenate([one[name] for one in blocks]) for name in ("row", "obs"))
        assert sorted(rows) == list(range(head - len(own), head))
        np.testing.assert_array_equal(own, values[rows.argsort(), 0])


def test_shares_that_are_too_small_are_filled_with_the_newest_steps():
    old = [stored(seed, 1, True) for seed in range(2)]
    resharding, new = divided(old, 3, 40)
    assert resharding.sizes.tolist() == [40, 40, 40]
    found = {step for blocks in new for step in transitions(blocks)}
    assert {step for block in old for step in transitions([block])[-57:]} <= found


def test_a_fragment_after_a_gap_is_not_linked_to_the_one_before_it():
    rng, buffer = np.random.default_rng(0), empty_buffer(100)
    for envs, marks in ((1, {}), (2, {AFTER_GAP: np.ones(1)})):
        fragment = random_fragment(rng, 2, envs)
        fragment["terminated"][:] = fragment["truncated"][:] = False
        buffer.add(replace(fragment, arrays=fragment.arrays | marks))
    assert buffer.get("kind", np.arange(5)).tolist() == [STEP, STEP, OPEN, STEP, STEP]
    assert buffer.get("previous", np.arange(5)).tolist() == [FIRST, 0, 1, UNKNOWN, UNKNOWN]
    assert buffer.streams == 3
