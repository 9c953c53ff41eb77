"""Sends each learner rank its share of a stored replay, which only rank 0 can read, one block at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import share_states, with_shares
from distrl.core.interfaces import ReplayStore
from distrl.core.ranks import Ranks
from distrl.core.specs import Arrays
from distrl.replay.blocks import block_numbers
from distrl.replay.resharding import LINK_COLUMNS, Resharding


class ReplayLoader:
    """All ranks call `own_state` and then `blocks`. The run may have been saved by any number of ranks."""

    def __init__(self, ranks: Ranks, directory: RunDirectory) -> None:
        self._ranks, self._directory = ranks, directory
        self._stored: list[Arrays] = []  # the state of each share
        self._resharding: Resharding | None = None  # on rank 0

    def own_state(self, learning: Arrays, store: ReplayStore) -> Arrays:
        """A checkpoint's `learning`, as if this rank alone had saved it."""
        ranks, self._stored = self._ranks, share_states(learning)
        if len(self._stored) == ranks.size:
            return with_shares(learning, [self._stored[ranks.rank]])
        (own,) = self._from_rank_zero(self._new_states(store))
        tail, head, *_ = own["counts"].tolist()
        store.unsaved.update(block_numbers(tail, head, store.block(-1)))
        return with_shares(learning, [own])

    def blocks(self, numbers: range, like: Arrays) -> Iterator[Arrays]:
        wanted = [range(*ends) for ends in self._ranks.gather_ints(numbers.start, numbers.stop)]
        return self._from_rank_zero(self._blocks(wanted, like))

    def _new_states(self, store: ReplayStore) -> Iterator[dict[int, Arrays]]:
        """An empty message for each block that it reads keeps the other ranks from timing out."""
        counts, links, size = np.array([one["counts"] for one in self._stored]), [], self._ranks.size
        for share, block in self._old_blocks(store.block(-1)):
            links.append((share, {name: block[name] for name in LINK_COLUMNS}))
            yield {}
        self._resharding = new = Resharding(counts[:, :2], links, size, store.capacity)
        # If too little is left, the run warms up again.
        steps = new.steps if new.has_lost_rows else self._ranks.split(int(counts[:, 2].sum()))
        rows = np.column_stack([new.heads - new.sizes, new.heads, steps, np.full(size, counts[0, 3])])
        states = {rank: {"counts": one} for rank, one in enumerate(rows)}
        if "priorities" in self._stored[0]:
            for rank, priorities in enumerate(new.by_rank([one["priorities"] for one in self._stored])):
                states[rank]["priorities"] = priorities
        yield states

    def _blocks(self, wanted: list[range], like: Arrays) -> Iterator[dict[int, Arrays]]:
        if new := self._resharding:
            yield from (new.parts(share, block) for share, block in self._old_blocks(like))
            return
        for rank, files in enumerate(self._directory.replay_shares(len(wanted))):
            yield from ({rank: block} for block in files.read(wanted[rank], like))

    def _old_blocks(self, like: Arrays) -> Iterator[tuple[int, Arrays]]:
        for share, files in enumerate(self._directory.replay_shares(len(self._stored))):
            tail, head, *_ = self._stored[share]["counts"].tolist()
            yield from ((share, block) for block in files.read(block_numbers(tail, head, like), like))

    def _from_rank_zero(self, messages: Iterable[dict[int, Arrays]]) -> Iterator[Arrays]:
        """What rank 0's `messages` hold for this rank. The other ranks' are not read."""
        ranks, rest = self._ranks, iter(() if self._ranks.rank else messages)
        while ranks.gather_ints((message := next(rest, None)) is not None)[0][0]:
            yield from ranks.exchange(message or {}).values()
