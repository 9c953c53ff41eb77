"""What a learner rank knows of the other ranks' batches: their rewards and episodes, and no observation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distrl.core.fragment import Fragment, merge
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import Ranks

# A fragment has an array of this name if the steps just before it went to another rank.
AFTER_GAP = "after_gap"

_EPISODE_COLUMNS = ("valid", "terminated", "truncated", "episode_return", "episode_length", "episode_success")
_ALL_RANKS = "all_ranks"


def gather_fragments(ranks: Ranks, own: Sequence[Fragment]) -> list[Fragment]:
    """Every rank's fragments, in the order of the ranks. Sources of different ranks are made to differ."""
    arrays = {"origins": np.array([(one.version, one.source) for one in own], np.int64)} if own else {}
    for number, fragment in enumerate(own):
        arrays |= prefixed(str(number), fragment.arrays)
    return [
        Fragment(version, section(str(number), part), source * ranks.size + rank)
        for rank, part in enumerate(ranks.gather(arrays))
        if part
        for number, (version, source) in enumerate(part["origins"].tolist())
    ]


def episodes_of(fragment: Fragment, more: Sequence[str] = ()) -> Fragment:
    """Only the flags, the arrays of ended episodes, and the columns in `more`."""
    arrays = {name: fragment[name] for name in (*_EPISODE_COLUMNS, *more)}
    return Fragment(fragment.version, arrays, fragment.source)


def with_outcomes(batch: Fragment, ranks: Ranks) -> Fragment:
    """This rank's batch, ready for `outcomes`. All ranks must call it together."""
    if ranks.size == 1:
        return batch
    own = episodes_of(batch, [name for name in batch.arrays if name.startswith(("reward", "raw/reward"))])
    joined = merge(gather_fragments(ranks, [own] if own.steps else []) or [own])
    return replace(batch, arrays=batch.arrays | prefixed(_ALL_RANKS, joined.arrays))


def outcomes(batch: Fragment) -> Fragment:
    """The rewards, flags and episodes of all ranks' batches, side by side. Every rank gets the same."""
    if f"{_ALL_RANKS}/valid" not in batch.arrays:
        return batch
    return Fragment(batch.version, section(_ALL_RANKS, batch.arrays))
