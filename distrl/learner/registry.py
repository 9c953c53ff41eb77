"""What the learner tracks about its actors: who is connected, what they sent, and what they evaluate."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from distrl.config.schema import Config
from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment
from distrl.core.printing import ThrottledWarnings, printable
from distrl.core.spaces import Spaces
from distrl.envs.info import MAX_INFO_NAMES, MAX_NAME_LENGTH, InfoSums
from distrl.learner.distributed.rank_info import RankInfo
from distrl.learner.outcome import ActorsLost
from distrl.telemetry.catalog import ACTOR_PHASES, MetricValues, labelled
from distrl.transport.messages import Delivery, EvalRequest, EvalResult, Hello, ModuleDigest, Welcome
from distrl.transport.server import Server
from distrl.transport.wire import encode

log = logging.getLogger(__name__)

_REMEMBERED_PEERS = 4096
_SEED_RANGE = 2**31 - 2**17  # an actor's last seed still fits the 32-bit integer that some simulators take
_REMEMBERED_FAILURES = 100
_FIRST_TIMEOUT_SECONDS = 10.0  # it doubles, since nobody knows how long an evaluation takes
_MAX_FAILURES = 3


@dataclass
class ActorEntry:
    peer: bytes
    number: int
    name: str
    slot: int  # the lowest that was free when it joined, so a replacement takes over its predecessor's
    version: int = -1  # of the parameters last sent to it

    def __str__(self) -> str:
        return f"Actor {self.number} ({self.name})"


class ActorRegistry:
    """The connected actors. Each gets a number, a slot and seeds that no actor of another rank has."""

    def __init__(
        self,
        server: Server,
        config: Config,
        spaces: Spaces,
        starts: int,
        rank_info: RankInfo,
        on_leaving: Callable[[int], None],
        code: Sequence[ModuleDigest],
    ) -> None:
        self.by_peer: dict[bytes, ActorEntry] = {}
        self.by_number: dict[int, ActorEntry] = {}
        self.departed: deque[bytes] = deque(maxlen=_REMEMBERED_PEERS)
        self.joined = 0
        self._server, self._config, self._spaces = server, config, spaces
        self._rank_info, self._on_leaving, self._code = rank_info, on_leaving, code
        self._first_seed = int(np.random.default_rng([config.seed, starts]).integers(_SEED_RANGE))

    def admit(self, peer: bytes, hello: Hello) -> None:
        config, rank_info = self._config, self._rank_info
        slot = min(set(range(len(self.by_peer) + 1)) - {actor.slot for actor in self.by_peer.values()})
        number, global_slot = (own * rank_info.size + rank_info.rank for own in (self.joined, slot))
        actor = ActorEntry(peer, number, printable(hello.name[:100]), slot)
        self.by_peer[peer] = self.by_number[number] = actor
        self.joined += 1
        log.info("%s joined.", actor)
        first_seed = (self._first_seed + number * config.envs_per_actor) % _SEED_RANGE
        welcome = Welcome(
            config.plain(), self._spaces.model_dump(), number, first_seed, global_slot, self._code
        )
        self.send(actor, encode(welcome.to_message()))

    def send(self, actor: ActorEntry, frames: Sequence[object]) -> None:
        if actor.peer in self.by_peer and not self._server.send(actor.peer, frames):
            outlook = "" if self._config.deterministic else " The run goes on without it."
            log.warning("%s is gone.%s", actor, outlook)
            self.remove(actor)

    def send_to_all(self, frames: Sequence[object]) -> None:
        for actor in list(self.by_peer.values()):
            self.send(actor, frames)

    def remove(self, actor: ActorEntry) -> None:
        del self.by_peer[actor.peer], self.by_number[actor.number]
        self.departed.append(actor.peer)
        self._server.forget(actor.peer)
        self._on_leaving(actor.number)


class IngestStats:
    """Counts the steps, times and failures that actors send. The receiver and the loop both use it."""

    def __init__(self) -> None:
        self.first_failure: str | None = None
        self._lock = threading.Lock()
        self.refusals = ThrottledWarnings(log)
        self._received_steps = self._trained_steps = self._failures = 0
        self._transit_seconds = 0.0
        self._discarded_steps: dict[str, float] = {"stale": 0, "run_ended": 0}
        self._seconds = dict.fromkeys(ACTOR_PHASES, 0.0)
        self._info = InfoSums()
        self._info_overflow_logged = False
        self._shown_failures: list[tuple[str, ...]] = []

    def note_delivery(self, delivery: Delivery, transit_seconds: float) -> None:
        steps = delivery.fragment.steps
        with self._lock:
            self._received_steps += steps
            self._transit_seconds += transit_seconds
            for phase in self._seconds:
                self._seconds[phase] += delivery.seconds.get(phase, 0.0)
            for name, (total, count) in delivery.info.items():
                self._info.add(name, total, count)
        if (delivery.info_overflowed or self._info.overflowed) and not self._info_overflow_logged:
            self._info_overflow_logged = True
            log.warning(
                "Only the first %d names in the environment's info, of up to %d printable characters, "
                "become metrics.",
                *(MAX_INFO_NAMES, MAX_NAME_LENGTH),
            )

    def note_trained(self, steps: int) -> None:
        """Until this call, the steps of a batch count as queued."""
        with self._lock:
            self._trained_steps += steps

    def discard_stale(self, fragments: list[Fragment]) -> None:
        with self._lock:
            self._discarded_steps["stale"] += sum(fragment.steps for fragment in fragments)

    def discard_queued(self) -> None:
        with self._lock:
            self._discarded_steps["run_ended"] += self._queued_steps()

    def note_failure(self, actor: str, text: str) -> None:
        """A traceback is shown once, however many actors meet it and whatever values its message holds."""
        self._failures += 1
        self.first_failure = self.first_failure or f"{actor}: {text}"
        location = tuple(line for line in text.splitlines() if line.startswith('  File "')) or (text,)
        if location in self._shown_failures:
            if self._received_steps:  # until then it is the run's error, and not this actor's
                log.warning("%s stopped on the same error.", actor)
        else:
            self._shown_failures = [*self._shown_failures[-_REMEMBERED_FAILURES:], location]
            log.error("%s stopped. %s", actor, text)

    def info_means(self) -> MetricValues:
        """Over the steps received since the last call."""
        with self._lock:
            sums = self._info.drain()
        return labelled("env_info", {name: total / count for name, (total, count) in sums.items()})

    def figures(self) -> MetricValues:
        with self._lock:
            return {
                "received_steps": self._received_steps,
                "trained_steps": self._trained_steps,
                "queued_steps": self._queued_steps(),
                "transit_seconds": self._transit_seconds,
                "actor_failures": self._failures,
                **labelled("discarded_steps", self._discarded_steps),
                **labelled("fleet_phase_seconds", self._seconds),
            }

    def _queued_steps(self) -> float:
        return self._received_steps - self._trained_steps - sum(self._discarded_steps.values())


@dataclass
class _OpenRequest:
    request: EvalRequest
    is_awaited: bool
    result: Future[EvalResult] = field(default_factory=Future)
    asked: int = 0  # how many actors
    ask_again_at: float = 0.0
    failures: int = 0


class EvaluationQueue:
    """Assigns evaluations to actors, and to other actors if those leave or do not answer.

    The training thread calls `submit` and `withdraw`, and the receiver's thread the rest.
    """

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
