"""Batches made of the fragments of all learner ranks. Every rank gets the same batch at the same turn."""

import math
import time
from collections.abc import Sequence

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.interfaces import Demand
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import Ranks
from distrl.learner.server import ActorServer

# A rank that waits on its own socket cannot hear that another has a fragment, so it looks up after this
# share of the time that it has waited already.
_WAIT_SHARE, _LEAST_WAIT_SECONDS = 0.1, 0.001
_MILLIONTHS = 1_000_000  # ranks exchange whole numbers


def deal(fragments: int, strengths: Sequence[int]) -> list[int]:
    """Each rank's share of a batch, such that the last of them is made soonest."""
    weights = strengths if any(strengths) else [1] * len(strengths)
    total = sum(weights)
    shares = [fragments * weight // total for weight in weights]
    for _ in range(fragments - sum(shares)):
        shares[max(range(len(shares)), key=lambda rank: weights[rank] / (shares[rank] + 1))] += 1
    return shares


class RankBatches:
    """On-policy, a batch has each rank's share. Off-policy, the ranks that have a fragment take turns."""

    def __init__(self, actors: ActorServer, ranks: Ranks, demand: Demand) -> None:
        self._actors, self._ranks, self._demand = actors, ranks, demand
        self._is_on_policy = demand.max_lag is not None
        self._last_giver = -1
        self._idle_since: float | None = None
        self._deal([0] * ranks.size)

    def next_batch(self, timeout: float) -> list[Fragment] | None:
        actors = self._actors
        if self._idle_since is None or actors.has_batch():
            actors.serve(0.0)
        else:
            waited = time.monotonic() - self._idle_since
            actors.serve(min(max(_WAIT_SHARE * waited, _LEAST_WAIT_SECONDS), timeout))
        scheduler = actors.scheduler
        own = (
            actors.has_batch(),
            round(_MILLIONTHS * scheduler.strength),
            round(_MILLIONTHS / scheduler.best_pace),
        )
        are_ready, strengths, best_rates = zip(*self._ranks.poll(*own), strict=True)
        if self._is_on_policy:
            scheduler.best_pace_anywhere = _MILLIONTHS / max(best_rates) if any(best_rates) else math.inf
        if givers := self._givers(are_ready):
            batch = self._shared(actors.take() if self._ranks.rank in givers else [])
            self._idle_since = None
        else:
            batch, self._idle_since = None, self._idle_since or time.monotonic()
        self._deal(strengths)
        return batch

    def _deal(self, strengths: Sequence[int]) -> None:
        if self._is_on_policy:
            self._actors.scheduler.share = deal(self._demand.fragments, strengths)[self._ranks.rank]

    def _givers(self, are_ready: Sequence[int]) -> list[int]:
        ready = [rank for rank, is_ready in enumerate(are_ready) if is_ready]
        if self._is_on_policy or not ready:
            return ready if all(are_ready) else []
        self._last_giver = next((rank for rank in ready if rank > self._last_giver), ready[0])
        return [self._last_giver]

    def _shared(self, own: list[Fragment]) -> list[Fragment]:
        arrays = {"origins": np.array([(one.version, one.source) for one in own], np.int64)} if own else {}
        for number, fragment in enumerate(own):
            arrays |= prefixed(str(number), fragment.arrays)
        return [
            Fragment(version, section(str(number), part), source)
            for part in self._ranks.gather(arrays)
            if part
            for number, (version, source) in enumerate(part["origins"].tolist())
        ]
