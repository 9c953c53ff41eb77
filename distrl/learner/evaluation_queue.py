"""Assigns evaluations to actors, and to other actors if those leave or do not answer."""

import itertools
import threading
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from distrl.core.errors import ProtocolError
from distrl.learner.outcome import ActorsLost
from distrl.transport.messages import EvalRequest, EvalResult

_FIRST_TIMEOUT_SECONDS = 10.0  # it doubles, since nobody knows how long an evaluation takes
_MAX_FAILURES = 3


@dataclass
class _OpenRequest:
    request: EvalRequest
    is_awaited: bool
    result: Future[EvalResult] = field(default_factory=Future)
    asked: int = 0  # how many actors
    ask_again_at: float = 0.0
    failures: int = 0


class EvaluationQueue:
    """The training thread calls `submit` and `withdraw`, and the receiver's thread the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._open: dict[int, _OpenRequest] = {}
        self._unanswered: set[tuple[int, int]] = set()  # an actor, and a request that it has not answered

    def submit(self, request: EvalRequest, is_awaited: bool) -> Future[EvalResult]:
        """A request that the run does not wait for is cancelled if its actor leaves."""
        with self._lock:
            self._open[next(self._numbers)] = one = _OpenRequest(request, is_awaited)
        return one.result

    def withdraw(self, results: Collection[Future[EvalResult]]) -> None:
        with self._lock:
            self._open = {number: one for number, one in self._open.items() if one.result not in results}

    def assign(self, actors: Collection[int], now: float) -> list[tuple[int, int, EvalRequest]]:
        """What to send now: the actor, the request's number, and the request."""
        if not (self._open and actors):
            return []
        assigned = []
        with self._lock:
            loads = Counter(actor for actor, _ in self._unanswered)
            for number, one in self._open.items():
                if one.asked and not (one.is_awaited and now >= one.ask_again_at):
                    continue
                actor = min(actors, key=loads.__getitem__)
                if one.asked and loads[actor]:
                    continue
                one.ask_again_at, one.asked = now + _FIRST_TIMEOUT_SECONDS * 2**one.asked, one.asked + 1
                loads[actor] += 1
                self._unanswered.add((actor, number))
                assigned.append((actor, number, one.request))
        return assigned

    def answer(self, actor: int, number: int, result: EvalResult) -> None:
        with self._lock:
            if (actor, number) not in self._unanswered:
                raise ProtocolError("an evaluation came that was not asked for")
            self._unanswered.remove((actor, number))
            if one := self._open.pop(number, None):
                one.result.set_result(result)

    def leave(self, actor: int, failure: str | None = None) -> None:
        with self._lock:
            left = {number for other, number in self._unanswered if other == actor}
            self._unanswered -= {(actor, number) for number in left}
            for number in left & self._open.keys():
                one = self._open[number]
                one.asked, one.failures = 0, one.failures + (failure is not None)
                if not one.is_awaited:
                    self._open.pop(number).result.cancel()
                elif one.failures >= _MAX_FAILURES:
                    message = f"{one.failures} actors have failed to evaluate the policy. The run is saved."
                    self._open.pop(number).result.set_exception(ActorsLost(message, failure))
