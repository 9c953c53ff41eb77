"""Divides a stored replay anew, for a run that resumes with another number of learner ranks."""

from collections.abc import Sequence

import numpy as np

from distrl.core.specs import Array, Arrays
from distrl.replay.buffer import FIRST, LINKS, OPEN, STEP, UNKNOWN

LINK_COLUMNS = ("row", *LINKS)


class Resharding:
    """Gives each rank equally many rows, in whole episodes of all ages. It needs only the rows' links.

    At most one episode is cut between two ranks. Both then get the observation at the cut, so that no step is
    lost. If the new shares cannot hold all rows, the oldest are left out.
    """

    def __init__(self, spans: Array, links: Sequence[tuple[int, Arrays]], ranks: int, capacity: int) -> None:
        """`spans` [old share, 2] are tails and heads. `links` has each block's share and `LINK_COLUMNS`."""
        self._spans, self._old_shares = spans, len(spans)
        share = np.concatenate([np.zeros(0, int), *(np.full(len(one["row"]), old) for old, one in links)])
        row, kind, previous, following = (
            np.concatenate([np.zeros(0, int), *(one[name] for _, one in links)]) for name in LINK_COLUMNS
        )
        tail, head = spans[share].T
        held = np.flatnonzero((row >= tail) & (row < head))
        self.has_lost_rows = len(held) < np.diff(spans).sum()
        by_age = held[np.argsort((row - tail + 1)[held] / (head - tail)[held], kind="stable")]
        kept = by_age[-(ranks * (capacity - 1) + 1) :]  # which leaves room for the cuts
        self._share, self._row, kind = share[kept], row[kept], kind[kept]
        self._keys = self._row * len(spans) + self._share
        self._by_key = self._keys.argsort()

        # From here on, a row is its index among those that are kept.
        following = self._find(self._share, following[kept])
        steps = np.flatnonzero((kind == STEP) & (following > np.arange(len(kept))))
        rank = _ranks_by_episode(len(kept), steps, following[steps], ranks)
        cut = steps[rank[following[steps]] != rank[steps]]
        self._copied = following[cut]
        following[cut] = len(kept) + np.arange(len(cut))
        self._source = np.concatenate([np.arange(len(kept)), self._copied])
        self._rank = np.concatenate([rank, rank[cut]])

        # A head keeps its distance from the start of the run, which n-step returns go by.
        self.sizes = np.bincount(self._rank, minlength=ranks)
        self.heads = np.maximum(self.sizes, spans[:, 1].sum() // ranks)
        self.steps = np.bincount(rank[steps], minlength=ranks)
        self._order = order = np.lexsort((self._source, self._rank))
        new = np.empty(len(order), np.int64)
        new[order] = np.arange(len(order)) + (self.heads - self.sizes.cumsum())[self._rank[order]]
        is_first = np.concatenate([previous[kept] == FIRST, np.zeros(len(cut), bool)])
        self._links: Arrays = {
            "row": new,
            "kind": np.where(kind == STEP, OPEN, kind).astype(np.uint8)[self._source],
            "previous": np.where(is_first, FIRST, UNKNOWN),
            "next": np.zeros_like(new),
        }
        self._links["kind"][steps], self._links["next"][steps] = STEP, new[following[steps]]
        self._links["previous"][following[steps]] = new[steps]

    def by_rank(self, old: Sequence[Array]) -> list[Array]:
        """From a value for each row of each old share, tail to head, to the same for the new shares."""
        ends = np.cumsum([len(one) for one in old])
        values = np.concatenate(old)[self._row + (ends - self._spans[:, 1])[self._share]]
        return np.split(values[self._source[self._order]], self.sizes.cumsum()[:-1])

    def parts(self, share: int, block: Arrays) -> dict[int, Arrays]:
        """A block of an old share as blocks of the new ones, by rank."""
        found = self._find(share, block["row"])
        places = np.flatnonzero(found >= 0)
        copies, copied_places = np.nonzero(self._copied[:, None] == found)
        rows = np.concatenate([found[places], len(self._keys) + copies])
        places, ranks = np.concatenate([places, copied_places]), self._rank[rows]
        return {
            rank: {name: one[places[ranks == rank]] for name, one in block.items()}
            | {name: one[rows[ranks == rank]] for name, one in self._links.items()}
            for rank in np.unique(ranks).tolist()
        }

    def _find(self, share: Array | int, rows: Array) -> Array:
        """The indices of these rows of old shares, or -1 for one that is not kept."""
        if not len(self._keys):
            return np.full(len(rows), -1)
        keys = rows * self._old_shares + share
        found = self._by_key.take(self._keys.searchsorted(keys, sorter=self._by_key), mode="clip")
        return np.where(self._keys[found] == keys, found, -1)


def _ranks_by_episode(rows: int, steps: Array, following: Array, ranks: int) -> Array:
    """Lines up the episodes in a random order, and cuts that line into equal parts."""
    start = np.arange(rows)
    start[following] = steps
    while ((earlier := start[start]) != start).any():  # each round looks twice as far back
        start = earlier
    line = np.argsort(np.random.default_rng(0).permutation(rows)[start], kind="stable")
    rank = np.empty(rows, int)
    rank[line] = np.repeat(np.arange(ranks), np.diff(rows * np.arange(ranks + 1) // ranks))
    return rank
