"""Flow control: who may send a fragment, and which fragments make the next batch.

Credits are numbered, and batches take them in order. At most `max_lag + 1` batches' worth are out, waiting
or in training, so a fragment is at most `max_lag` versions old when its turn comes. With no limit on lag,
there is one for each actor and one more, and a batch takes what has arrived. No sockets or clocks here.

Dropping a fragment that its environment made late would hide slow steps, such as episodes' ends, from
training. So that one is kept whatever its age, and batches then wait that long for the next of its kind.
"""

import heapq
import math
import statistics
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Demand

_MIN_TIMEOUT_SECONDS = 1.0
_TIMEOUT_IN_USUAL_WAITS = 4.0
_TIMEOUT_IN_SLOWEST_STEPS = 2.0
_SLOWEST_FADES_OVER = 64  # fragments of each actor
_RETRY_SHARE = 0.1
# A review looks at every actor, so with many actors it comes only after this share of them has delivered.
_REVIEW_SHARE, _REVIEW_SECONDS = 0.25, 0.25


def max_credits(demand: Demand) -> int:
    """How many credits one actor may hold at once."""
    return max(2, (demand.max_lag or 0) + 1)


@dataclass
class _ActorState:
    credits: list[int] = field(default_factory=list)
    busy_since: float = 0.0  # its last delivery, or the grant that ended its idleness
    away_before: float = 0.0  # how long the learner had been away by then
    last_credit: int = -1
    pace: float | None = None  # seconds per fragment, of work and on the way
    missed_timeout: float = math.inf  # the timeout that ran out, while it is overdue


class CreditScheduler:
    """Gives each credit to the actor that would deliver it first, and stops waiting for one that stalls."""

    def __init__(self, demand: Demand) -> None:
        self._demand, self._keeps_order = demand, demand.max_lag is not None
        self.share = demand.fragments  # of a batch; less where other learners bring the rest
        self.in_training = 0  # batches that were taken, and whose version is not published yet
        self._has_just_published = False
        self.best_pace = self.best_pace_anywhere = math.inf  # here, and among all learners
        self._max_credits = max_credits(demand)  # the rest waits for an actor about to join
        self._actors: dict[int, _ActorState] = {}
        self._busy = OrderedDict[int, _ActorState]()  # not overdue; the longest at work comes first
        self._awaited: set[int] = set()  # their credits
        self._overdue: set[int] = set()
        self._offers: list[tuple[int, int, int]] = []  # a heap of `_offer`s, some of them outdated
        self._arrived: dict[int, Fragment] = {}
        self._oldest_version = math.inf  # of those, or older
        self._next_credit = 0
        self._waits: deque[float] = deque(maxlen=32)
        self._slowest_env_seconds = 0.0
        self._kept_below = 0  # no earlier credit's fragment is too old
        self._away_seconds = 0.0
        self._fastest_pace, self._timeout = math.inf, _MIN_TIMEOUT_SECONDS
        self._reviewed_at, self._unreviewed = -math.inf, 0

    @property
    def window(self) -> int:
        fragments, max_lag = self.share, self._demand.max_lag
        return fragments + self._actor_count() if max_lag is None else fragments * (max_lag + 1)

    @property
    def queue_depth(self) -> int:
        return len(self._arrived)

    @property
    def overdue(self) -> int:
        return len(self._overdue)

    @property
    def strength(self) -> float:
        """How many of the fastest actor would do the work of those that are not overdue."""
        return sum(
            1 / self._slowness(one) for actor, one in self._actors.items() if actor not in self._overdue
        )

    def join(self, actor: int) -> None:
        self._actors.setdefault(actor, _ActorState())
        self._reviewed_at = -math.inf

    def leave(self, actor: int) -> None:
        if state := self._actors.pop(actor, None):
            self._overdue.discard(actor)
            self._stop_waiting(actor, state)

    def note_learner_busy(self, seconds: float) -> None:
        """The learner was not listening, so a fragment may have waited here for that long."""
        self._away_seconds += seconds

    def note_published(self) -> None:
        self.in_training, self._has_just_published = max(self.in_training - 1, 0), True

    def grant(self, now: float) -> list[tuple[int, int]]:
        """The credits to send now."""
        self._mark_overdue(now)
        granted = []
        in_use = len(self._arrived) + len(self._awaited) + self.in_training * self.share
        for actor in self._recipients(self.window - in_use):
            state = self._actors[actor]
            state.credits.append(self._next_credit)
            state.last_credit = self._next_credit
            self._awaited.add(self._next_credit)
            if len(state.credits) == 1:
                self._restart_clock(actor, state, now)
            self._push_offer(actor)
            granted.append((actor, self._next_credit))
            self._next_credit += 1
        return granted

    def redeem(
        self,
        actor: int,
        credit: int,
        fragment: Fragment,
        work: float,
        now: float,
        other_work: float = 0.0,
        env_seconds: float = 0.0,
    ) -> float:
        """The actor spent `work` seconds on it, `env_seconds` among them, and `other_work` on the rest.

        Returns how much longer than both the learner listened for it: at least that was spent on the way.
        """
        state = self._actors.get(actor)
        if state is None or credit not in state.credits:
            raise ProtocolError("a fragment came without a credit")
        waited = now - state.busy_since
        transit = max(waited - (self._away_seconds - state.away_before) - work - other_work, 0.0)
        seconds = work + transit
        state.pace = seconds if state.pace is None else 0.75 * state.pace + 0.25 * seconds
        self._waits.append(waited)
        self._note_env_seconds(state, min(env_seconds, waited), waited)
        self._stop_waiting(actor, state)
        state.credits.remove(credit)
        self._overdue.discard(actor)
        self._awaited.update(state.credits)
        self._restart_clock(actor, state, now)
        self._push_offer(actor)
        self._unreviewed += 1
        self._arrived[credit] = fragment
        self._oldest_version = min(self._oldest_version, fragment.version)
        return transit

    def remove_older_than(self, version: float) -> list[Fragment]:
        if version <= self._oldest_version:
            return []
        self._oldest_version = version
        stale = [
            credit
            for credit, fragment in self._arrived.items()
            if fragment.version < version and credit >= self._kept_below
        ]
        return [self._arrived.pop(credit) for credit in stale]

    def has_batch(self, now: float) -> bool:
        if len(self._arrived) < self.share:
            return False
        self._mark_overdue(now)
        if not (self._keeps_order and self._awaited and self.share):
            return True
        return min(self._awaited) > sorted(self._arrived)[self.share - 1]

    def take(self) -> list[Fragment]:
        return [self._arrived.pop(credit) for credit in sorted(self._arrived)[: self.share]]

    def _note_env_seconds(self, state: _ActorState, seconds: float, waited: float) -> None:
        # Only if steps were most of the wait: ordinary ones also add to a delay that a fault has caused.
        if state.missed_timeout < waited < _TIMEOUT_IN_SLOWEST_STEPS * seconds:
            self._kept_below = self._next_credit  # also the fragments that this one pushes into a later batch
        state.missed_timeout = math.inf
        fading = 1 - 1 / (_SLOWEST_FADES_OVER * len(self._actors))
        self._slowest_env_seconds = max(seconds, fading * self._slowest_env_seconds)

    def _actor_count(self) -> int:
        return len(self._actors)

    def _restart_clock(self, actor: int, state: _ActorState, now: float) -> None:
        state.busy_since, state.away_before = now, self._away_seconds
        if state.credits:
            self._busy[actor] = state

    def _stop_waiting(self, actor: int, state: _ActorState) -> None:
        self._busy.pop(actor, None)
        self._awaited.difference_update(state.credits)

    def _mark_overdue(self, now: float) -> None:
        """An overdue actor's share goes to the others until it delivers."""
        if self._unreviewed > _REVIEW_SHARE * len(self._actors) or now - self._reviewed_at > _REVIEW_SECONDS:
            self._review(now)
        if self.in_training and not self._has_just_published:
            return  # nobody waits for it yet, and its credits could make a fragment too many
        self._has_just_published = False
        # Without a limit on lag no fragment is dropped, and none waits for another.
        slowest = _TIMEOUT_IN_SLOWEST_STEPS * self._slowest_env_seconds * self._keeps_order
        timeout = max(self._timeout, slowest)
        while self._busy:
            actor, state = next(iter(self._busy.items()))
            if now - state.busy_since <= timeout:
                break
            state.missed_timeout = timeout
            self._overdue.add(actor)
            self._stop_waiting(actor, state)

    def _review(self, now: float) -> None:
        self._reviewed_at, self._unreviewed = now, 0
        usual = statistics.median(self._waits) if self._waits else 0.0
        self._timeout = max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_IN_USUAL_WAITS * usual)
        paces = (one.pace for actor, one in self._actors.items() if actor not in self._overdue)
        self.best_pace = min(filter(None, paces), default=math.inf)
        self._fastest_pace = min(self.best_pace, self.best_pace_anywhere)
        for state in self._actors.values():
            # An actor that was passed over gets another try, once the wait it could cause is a small share.
            if not state.credits and state.pace and state.pace >= 2 * self._fastest_pace:
                affordable = (now - state.busy_since) * _RETRY_SHARE
                state.pace = None if affordable > min(state.pace, self._timeout) else state.pace
        self._offers = sorted(filter(None, map(self._offer, self._actors)))

    def _offer(self, actor: int) -> tuple[int, int, int] | None:
        """When the actor would deliver one more fragment, its last credit, and its number."""
        state = self._actors.get(actor)
        if state is None or actor in self._overdue:
            return None
        return (len(state.credits) + 1) * self._slowness(state), state.last_credit, actor

    def _slowness(self, state: _ActorState) -> int:
        """Rounding down keeps noise from mattering: similar actors simply take turns."""
        return int((state.pace or 0.0) / self._fastest_pace) or 1

    def _push_offer(self, actor: int) -> None:
        if offer := self._offer(actor):
            heapq.heappush(self._offers, offer)

    def _recipients(self, credits: int) -> Iterator[int]:
        """An actor that has all that it may hold still wins credits. They wait for it, and the rest go on."""
        full: list[tuple[int, int, int]] = []  # a heap of their further offers
        while credits > 0 and self._offers:
            *_, actor = offer = self._offers[0]
            if offer != self._offer(actor):
                heapq.heappop(self._offers)
            elif len(self._actors[actor].credits) >= self._max_credits:
                heapq.heappush(full, heapq.heappop(self._offers))
            elif full and full[0] < offer:
                turn, last_credit, actor = full[0]
                heapq.heapreplace(full, (turn + self._slowness(self._actors[actor]), last_credit, actor))
                credits -= 1
            else:
                yield actor
                credits -= 1
        for *_, actor in full:
            self._push_offer(actor)


class LockstepScheduler(CreditScheduler):
    """Gives credits in turn to a fixed number of actors and waits for each: timing changes nothing."""

    def __init__(self, demand: Demand, actors: int) -> None:
        super().__init__(demand)
        self._fixed_actors, self._keeps_order = actors, True

    def _actor_count(self) -> int:
        return self._fixed_actors

    def _mark_overdue(self, now: float) -> None:
        """No actor is ever overdue."""

    def _push_offer(self, actor: int) -> None:
        """Turns are fixed."""

    def _recipients(self, credits: int) -> Iterator[int]:
        present = sorted(self._actors)[: self._fixed_actors]
        if present and (self._next_credit or len(present) == self._fixed_actors):
            for _ in range(credits):
                yield present[self._next_credit % len(present)]
