"""Flow control: who may send a fragment, and which fragments make the next batch.

Credits are numbered, and batches take them in order. At most `max_lag + 1` batches' worth are out or
waiting, so a fragment is at most `max_lag` versions old when its turn comes. With no limit on lag, there
is one for each actor and one more, and a batch takes what has arrived. No sockets or clocks here.
"""

import statistics
from collections import deque
from dataclasses import dataclass, field

from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Demand

_LEAST_PATIENCE_SECONDS = 1.0
_PATIENCE_IN_USUAL_WAITS = 4.0
_RETRY_SHARE = 0.1


@dataclass
class _Account:
    credits: list[int] = field(default_factory=list)
    busy_since: float = 0.0  # its last delivery, or the grant that ended its idleness
    last_credit: int = -1
    pace: float | None = None  # seconds of work per fragment


class Ledger:
    """Gives each credit to the actor that would deliver it first, and stops waiting for one that stalls."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._accounts: dict[int, _Account] = {}
        self._arrived: dict[int, Fragment] = {}
        self._next_credit = 0
        self._waits: deque[float] = deque(maxlen=32)

    @property
    def window(self) -> int:
        fragments, max_lag = self._demand.fragments, self._demand.max_lag
        return fragments + self._seated() if max_lag is None else fragments * (max_lag + 1)

    @property
    def queue_depth(self) -> int:
        return len(self._arrived)

    def join(self, actor: int) -> None:
        self._accounts.setdefault(actor, _Account())

    def leave(self, actor: int) -> None:
        self._accounts.pop(actor, None)

    def grant(self, now: float) -> list[tuple[int, int]]:
        """The credits to send now. Call it only when the newest version is published."""
        self._forgive_slowness(now)
        trusted = self._trusted(now)
        granted = []
        for _ in range(self.window - len(self._expected(trusted))):
            if (actor := self._choose(trusted)) is None:
                break
            account = trusted[actor]
            if not account.credits:
                account.busy_since = now
            account.credits.append(self._next_credit)
            account.last_credit = self._next_credit
            granted.append((actor, self._next_credit))
            self._next_credit += 1
        return granted

    def redeem(self, actor: int, credit: int, fragment: Fragment, work_seconds: float, now: float) -> None:
        account = self._accounts.get(actor)
        if account is None or credit not in account.credits:
            raise ProtocolError("a fragment came without a credit")
        account.credits.remove(credit)
        account.pace = work_seconds if account.pace is None else 0.75 * account.pace + 0.25 * work_seconds
        self._waits.append(now - account.busy_since)
        account.busy_since = now
        self._arrived[credit] = fragment

    def remove_older_than(self, version: float) -> list[Fragment]:
        stale = [credit for credit, fragment in self._arrived.items() if fragment.version < version]
        return [self._arrived.pop(credit) for credit in stale]

    def take_batch(self, now: float) -> list[Fragment] | None:
        due = sorted(self._in_line(now))[: self._demand.fragments]
        if len(due) < self._demand.fragments or not all(credit in self._arrived for credit in due):
            return None
        return [self._arrived.pop(credit) for credit in due]

    def _seated(self) -> int:
        return len(self._accounts)

    def _in_line(self, now: float) -> list[int]:
        return list(self._arrived) if self._demand.max_lag is None else self._expected(self._trusted(now))

    def _expected(self, trusted: dict[int, _Account]) -> list[int]:
        return [*self._arrived, *(credit for account in trusted.values() for credit in account.credits)]

    def _fastest_pace(self) -> float:
        return min((account.pace for account in self._accounts.values() if account.pace), default=1.0)

    def _patience(self) -> float:
        usual = statistics.median(self._waits) if self._waits else 0.0
        return max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_USUAL_WAITS * usual)

    def _forgive_slowness(self, now: float) -> None:
        """An actor that was passed over gets another try, once the wait it could cause is a small share."""
        patience, fastest = self._patience(), self._fastest_pace()
        for account in self._accounts.values():
            idle = 0.0 if account.credits else now - account.busy_since
            if (
                account.pace
                and account.pace >= 2 * fastest
                and idle * _RETRY_SHARE > min(account.pace, patience)
            ):
                account.pace = None

    def _trusted(self, now: float) -> dict[int, _Account]:
        """All but the overdue actors, whose share goes to the others until they deliver."""
        patience = self._patience()
        return {
            actor: account
            for actor, account in self._accounts.items()
            if not account.credits or now - account.busy_since <= patience
        }

    def _choose(self, trusted: dict[int, _Account]) -> int | None:
        if not trusted:
            return None
        fastest = self._fastest_pace()

        def finish_time(actor: int) -> tuple[int, int]:
            account = trusted[actor]
            # Rounding down keeps noise from mattering: similar actors simply take turns.
            slowness = int((account.pace or fastest) / fastest)
            return (len(account.credits) + 1) * slowness, account.last_credit

        actor = min(trusted, key=finish_time)
        # Holding some credit back leaves work for an actor that is about to join.
        return actor if len(trusted[actor].credits) < max(2, (self._demand.max_lag or 0) + 1) else None


class LockstepLedger(Ledger):
    """Deals credits in turn to a fixed number of actors and waits for each: timing changes nothing."""

    def __init__(self, demand: Demand, actors: int) -> None:
        super().__init__(demand)
        self._seats = actors

    def _seated(self) -> int:
        return self._seats

    def _in_line(self, now: float) -> list[int]:
        return self._expected(self._accounts)

    def _trusted(self, now: float) -> dict[int, _Account]:
        return self._accounts

    def _choose(self, trusted: dict[int, _Account]) -> int | None:
        seated = sorted(trusted)[: self._seats]
        if not seated or (self._next_credit == 0 and len(seated) < self._seats):
            return None
        return seated[self._next_credit % len(seated)]
