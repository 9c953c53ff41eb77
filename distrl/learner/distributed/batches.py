"""Gives each learner rank its share of a batch: its own actors' fragments, and others' if it is short."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from distrl.core.fragment import Fragment, FragmentSpec, merge
from distrl.core.rank_batches import AFTER_GAP, gather_fragments
from distrl.core.ranks import Ranks
from distrl.core.specs import MASK
from distrl.learner.batch import Batch
from distrl.learner.distributed.routes import ReplayRoutes, in_turn, split_batch, transfers
from distrl.learner.receiver import Receiver
from distrl.learner.server import ActorServer
from distrl.learner.task_counter import TaskCounter

# A rank that waits for its own actors does not notice that another has a fragment, so it asks again after
# this share of the time that it has already waited.
_WAIT_SHARE, _MIN_WAIT_SECONDS = 0.1, 0.001
_MILLIONTHS = 1_000_000  # ranks exchange whole numbers
_NO_ACTOR = -1
# For so long, a rank counts the actors that it should have. Else the first to start would collect it all.
_STARTING_SECONDS = 5.0


class RankReceiver(Receiver):
    """On-policy, a round waits for each rank's part of a batch. Off-policy, it takes the fragments at hand.

    The receiver's thread only receives. The training thread, which makes all collectives, builds the batch.
    Unless the algorithm `is_sharded`, every rank gets all of it.
    """

    def __init__(
        self, actors: ActorServer, prepare: Callable[[Fragment], Fragment], ranks: Ranks, is_sharded: bool
    ) -> None:
        super().__init__(actors, prepare)
        self._ranks, self._is_sharded, self.counter = ranks, is_sharded, TaskCounter(ranks)
        self._is_on_policy = actors.demand.max_lag is not None
        self._routes, self._blank = ReplayRoutes(ranks.size, actors.spec.envs), blank_fragment(actors.spec)
        self._last_spans: dict[int, list[slice]] = {}  # by actor: the environments that each rank got
        self._has_share = False
        self._first_turn = 0
        self._idle_since: float | None = None
        self._shares: list[int] = []  # on-policy, how many fragments each rank collects
        self._starting_until = time.monotonic() + _STARTING_SECONDS
        self._set_shares(ranks.split(actors.wanted))

    def next_batch(self, timeout: float) -> Batch | None:
        waited = time.monotonic() - (self._idle_since or 0.0)
        patience = min(max(_WAIT_SHARE * waited, _MIN_WAIT_SECONDS), timeout) if self._idle_since else 0.0
        self._wait(self._has_batch, patience)
        actors, scheduler, shares = self._actors, self._actors.scheduler, self._shares
        with self._serving:
            is_ready, strength, pace = actors.has_batch(), scheduler.strength, scheduler.best_pace
        if time.monotonic() < self._starting_until:
            strength = max(strength, self._ranks.split(actors.wanted)[self._ranks.rank])
        are_ready, strengths, best_rates = zip(
            *self._ranks.gather_ints(is_ready, round(_MILLIONTHS * strength), round(_MILLIONTHS / pace)),
            strict=True,
        )
        contributors = self._contributors(are_ready, strengths)
        with self._serving:
            own = actors.take() if self._ranks.rank in contributors else []
            if self._is_on_policy:
                scheduler.best_pace_anywhere = _MILLIONTHS / max(best_rates) if any(best_rates) else math.inf
            self._set_shares(strengths)
            self._has_share = actors.has_batch()
        if not contributors:
            self._idle_since = self._idle_since or time.monotonic()
            self._log_if_slow("fragments")
            return None
        self._idle_since, self._starting_until = None, 0.0
        if not self._is_sharded:
            parts = gather_fragments(self._ranks, own)
        else:
            parts = self._batch_share(own, shares) if self._is_on_policy else self._replay_share(own)
        return self.counter.add(self._prepare(merge(parts or [self._blank], self._buffers.empty)), own)

    def _offer_batch(self) -> None:
        with self._changed:
            self._has_share = self._actors.has_batch()
            if self._has_share:
                self._changed.notify()

    def _has_batch(self) -> bool:
        return self._has_share

    def _set_shares(self, strengths: Sequence[int]) -> None:
        if self._is_on_policy:
            self._shares = split_batch(self._actors.demand.fragments, strengths)
            share = self._shares[self._ranks.rank]
            before, self._actors.scheduler.share = self._actors.scheduler.share, share
            if share > before:  # there are credits to grant
                self._actors.wake()

    def _contributors(self, are_ready: Sequence[int], strengths: Sequence[int]) -> list[int]:
        ready = [rank for rank, is_ready in enumerate(are_ready) if is_ready]
        if self._is_on_policy or not ready:
            return ready if all(are_ready) else []
        if not self._is_sharded:
            first = in_turn(ready, self._first_turn)[0]
            self._first_turn = first + 1
            return [first]
        # The first routes follow from who is ready, so they wait for every rank that has a working actor.
        is_late = any(one and not is_ready for one, is_ready in zip(strengths, are_ready, strict=True))
        return [] if is_late and not self._routes.has_begun else self._routes.next_round(ready)

    def _batch_share(self, own: list[Fragment], shares: Sequence[int]) -> list[Fragment]:
        """Each rank always trains on the same number of environments, whoever has collected them."""
        ranks, held = self._ranks, np.array(shares) * self._actors.spec.envs
        wanted = np.array(ranks.split(int(held.sum())))
        if (held == wanted).all():
            return own
        spans = _spans(transfers(held, wanted)[ranks.rank].tolist())
        return _hand_over(ranks, _divided(merge(own), spans) if own else {})

    def _replay_share(self, own: list[Fragment]) -> list[Fragment]:
        parts: dict[int, Fragment] = {}
        for fragment in own:  # at most one
            spans = _spans(self._routes.envs[self._ranks.rank].tolist())
            before, self._last_spans[fragment.source] = self._last_spans.get(fragment.source, spans), spans
            for rank, part in _divided(fragment, spans).items():
                gap = {} if spans[rank] == before[rank] else {AFTER_GAP: np.ones(1, bool)}
                parts[rank] = replace(part, arrays=part.arrays | gap)
        return _hand_over(self._ranks, parts) if self._routes.moves_any else list(parts.values())


def blank_fragment(spec: FragmentSpec) -> Fragment:
    """One environment without a valid step, for a rank that gets nothing in a round."""
    specs = replace(spec, envs=1).arrays(0)
    arrays = {name: np.full(one.shape, name == MASK, one.dtype) for name, one in specs.items()}
    return Fragment(0, arrays, _NO_ACTOR)


def _spans(counts: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _divided(fragment: Fragment, spans: Sequence[slice]) -> dict[int, Fragment]:
    """The environments in each span that has any, by the span's index."""
    ended, parts = np.nonzero(fragment.done)[1], {}
    for index, span in enumerate(spans):
        if span.stop > span.start:
            episodes = (ended >= span.start) & (ended < span.stop)
            arrays = {
                name: array[episodes] if name.startswith(("final_", "episode_")) else array[:, span]
                for name, array in fragment.arrays.items()
            }
            parts[index] = replace(fragment, arrays=arrays)
    return parts


def _hand_over(ranks: Ranks, parts: dict[int, Fragment]) -> list[Fragment]:
    """Sends each part to its rank, and returns those for this one."""
    sent = {rank: one.arrays | {"origin": np.array([one.version, one.source])} for rank, one in parts.items()}
    received = []
    for arrays in ranks.exchange(sent).values():
        version, source = arrays.pop("origin").tolist()
        received.append(Fragment(version, arrays, source))
    return received
