"""Makes batches from the fragments of all learner ranks. Every rank gets the same batches in order."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import Ranks
from distrl.learner.receiver import Batch, Receiver
from distrl.learner.server import ActorServer

# A rank that waits for its own actors does not notice that another has a fragment, so it asks again after
# this share of the time that it has already waited.
_WAIT_SHARE, _MIN_WAIT_SECONDS = 0.1, 0.001
_MILLIONTHS = 1_000_000  # ranks exchange whole numbers


def split_batch(fragments: int, strengths: Sequence[int]) -> list[int]:
    """How many of a batch's fragments each rank collects, given its actors' speed, to finish soonest."""
    weights = strengths if any(strengths) else [1] * len(strengths)
    total = sum(weights)
    shares = [fragments * weight // total for weight in weights]
    for _ in range(fragments - sum(shares)):
        shares[max(range(len(shares)), key=lambda rank: weights[rank] / (shares[rank] + 1))] += 1
    return shares


class RankReceiver(Receiver):
    """On-policy, a batch has each rank's share. Off-policy, the ranks that have a fragment take turns.

    The receiver's thread only receives. The training thread, which makes all collectives, gathers the batch.
    """

    def __init__(self, actors: ActorServer, prepare: Callable[[Fragment], Fragment], ranks: Ranks) -> None:
        super().__init__(actors, prepare)
        self._ranks, self._is_on_policy = ranks, actors.demand.max_lag is not None
        self._has_share = False
        self._last_contributor = -1
        self._idle_since: float | None = None
        self._set_share([0] * ranks.size)

    def next_batch(self, timeout: float) -> Batch | None:
        waited = time.monotonic() - (self._idle_since or 0.0)
        patience = min(max(_WAIT_SHARE * waited, _MIN_WAIT_SECONDS), timeout) if self._idle_since else 0.0
        self._wait(self._has_batch, patience)
        actors, scheduler = self._actors, self._actors.scheduler
        with self._serving:
            is_ready, strength, pace = actors.has_batch(), scheduler.strength, scheduler.best_pace
        are_ready, strengths, best_rates = zip(
            *self._ranks.gather_ints(is_ready, round(_MILLIONTHS * strength), round(_MILLIONTHS / pace)),
            strict=True,
        )
        contributors = self._contributors(are_ready)
        with self._serving:
            own = actors.take() if self._ranks.rank in contributors else []
            if self._is_on_policy:
                scheduler.best_pace_anywhere = _MILLIONTHS / max(best_rates) if any(best_rates) else math.inf
            self._set_share(strengths)
            self._has_share = actors.has_batch()
        if not contributors:
            self._idle_since = self._idle_since or time.monotonic()
            self._log_if_slow("fragments")
            return None
        self._idle_since = None
        return self._prepared(self._gather(own), own)

    def _offer_batch(self) -> None:
        with self._changed:
            self._has_share = self._actors.has_batch()
            if self._has_share:
                self._changed.notify()

    def _has_batch(self) -> bool:
        return self._has_share

    def _set_share(self, strengths: Sequence[int]) -> None:
        if self._is_on_policy:
            share = split_batch(self._actors.demand.fragments, strengths)[self._ranks.rank]
            before, self._actors.scheduler.share = self._actors.scheduler.share, share
            if share > before:  # there are credits to grant
                self._actors.wake()

    def _contributors(self, are_ready: Sequence[int]) -> list[int]:
        ready = [rank for rank, is_ready in enumerate(are_ready) if is_ready]
        if self._is_on_policy or not ready:
            return ready if all(are_ready) else []
        self._last_contributor = next((rank for rank in ready if rank > self._last_contributor), ready[0])
        return [self._last_contributor]

    def _gather(self, own: list[Fragment]) -> list[Fragment]:
        arrays = {"origins": np.array([(one.version, one.source) for one in own], np.int64)} if own else {}
        for number, fragment in enumerate(own):
            arrays |= prefixed(str(number), fragment.arrays)
        return [
            Fragment(version, section(str(number), part), source)
            for part in self._ranks.gather(arrays)
            if part
            for number, (version, source) in enumerate(part["origins"].tolist())
        ]
