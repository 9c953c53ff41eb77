"""The learner's server for its actors: it sends parameters and credits, and receives fragments."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from distrl.agent.layout import RunLayout, run_layout
from distrl.agent.recorder import chunk_spec, max_chunk_bytes
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.call_history import NO_CALLS
from distrl.config.schema import Config
from distrl.core import heartbeat
from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment, FragmentSpec
from distrl.core.parameters import Parameters
from distrl.core.printing import printable
from distrl.core.spaces import Spaces
from distrl.datasets.chunks import PIECE_COLUMNS
from distrl.envs.batch import MAX_FIRST_SEED
from distrl.learner.distributed.rank_info import SINGLE_RANK, RankInfo
from distrl.learner.episode_writer import EpisodeWriter
from distrl.learner.evaluation_queue import EvaluationQueue
from distrl.learner.ingest_stats import IngestStats
from distrl.telemetry.catalog import MetricValues
from distrl.transport.address import Address
from distrl.transport.compression import find_codec
from distrl.transport.credit import CreditScheduler, LockstepScheduler, max_credits
from distrl.transport.keys import LearnerKeys
from distrl.transport.listener import Limits
from distrl.transport.messages import (
    FINISH,
    HEARTBEAT,
    Credit,
    Delivery,
    EvalRequest,
    EvalResult,
    Failure,
    Hello,
    ModuleDigest,
    Refusal,
    Welcome,
    calls_message,
    opponent_message,
    parameters_message,
)
from distrl.transport.server import Server
from distrl.transport.shared_memory import ALIGNMENT
from distrl.transport.wire import MAX_ACTOR_HEADER_BYTES, Message, VersionError, encode

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_DEFAULT_PORT = 5555
_REMEMBERED_PEERS = 4096
_LINGER_SECONDS = 5.0  # a waiting actor tries to join at least every 2 s
_LINGER_TICK_SECONDS = 0.1


@dataclass
class ActorEntry:
    peer: bytes
    number: int
    name: str
    slot: int  # the lowest that was free when it joined, so a replacement takes over its predecessor's
    version: int = -1  # of the parameters last sent to it
    opponents: frozenset[int] = frozenset()  # the past versions that those list
    calls: int = 0  # how many it was sent
    is_gone: bool = False  # a message could not be sent to it

    def __str__(self) -> str:
        return f"Actor {self.number} ({self.name})"


class ActorServer:
    """Handles the actors' messages, and queues their fragments until there are enough for a batch."""

    def __init__(
        self,
        server: Server,
        config: Config,
        spaces: Spaces,
        starts: int,
        episode_writer: EpisodeWriter | None = None,
        rank_info: RankInfo = SINGLE_RANK,
        code: Sequence[ModuleDigest] = (),
    ) -> None:
        self.stats, self.wanted = IngestStats(), config.actors
        self.evaluations = EvaluationQueue()
        self.calls = NO_CALLS  # any thread may replace them; an actor gets them before its next task
        self.has_lost_required_actor = False  # a deterministic run's actor has left
        self.first_credit_at: float | None = None
        self.prepared_fragments = 0  # taken, and still waiting for their update
        self._server, self._episode_writer = server, episode_writer
        self._config, self._spaces, self._rank_info, self._code = config, spaces, rank_info, code
        self.spec, self.demand = layout = run_layout(config, spaces)
        self._codec, self._max_bytes = (
            find_codec(config.compression),
            actor_limits(config, spaces, layout).arrays,
        )
        lockstep, demand = config.deterministic, self.demand
        self.scheduler = LockstepScheduler(demand, config.actors) if lockstep else CreditScheduler(demand)
        self._by_peer: dict[bytes, ActorEntry] = {}
        self._by_number: dict[int, ActorEntry] = {}
        self._departed: deque[ActorEntry] = deque(maxlen=_REMEMBERED_PEERS)
        self._joined = 0
        self._starts = starts
        self._served_at, self._idle_seconds = time.monotonic(), 0.0
        self._version = -1
        self._parameter_frames: list[object] = []
        self._opponents: dict[int, Parameters] = {}  # by version
        self._heartbeat_at = 0.0
        self._ready: set[int] = set()  # the actors that have built their environments

    @property
    def size(self) -> int:
        return len(self._by_peer)

    def publish(self, parameters: Parameters) -> None:
        """Parameters travel with the next credit, so versions that an actor would skip are never sent."""
        self._version = parameters.version
        self.scheduler.note_published()
        self._parameter_frames = encode(parameters_message(parameters))
        self._opponents = {one.parameters.version: one.parameters for one in parameters.opponents}
        self.serve()

    def evaluate(self, request: EvalRequest, is_awaited: bool) -> Future[EvalResult]:
        """Asks an actor to evaluate a policy. Any thread may call this."""
        result = self.evaluations.submit(request, is_awaited)
        self.wake()
        return result

    def has_batch(self) -> bool:
        return self.scheduler.has_batch(time.monotonic())

    def take(self) -> list[Fragment]:
        """The fragments for one update. Their credits come free when its version is published."""
        batch = self.scheduler.take()
        self.scheduler.in_training += 1
        self._discard_stale()
        return batch

    def wait(self, timeout: float) -> None:
        """Waits until a message arrives, or another thread calls `wake`."""
        started, is_idle = time.monotonic(), not self.scheduler.in_training
        self._server.wait(timeout)
        if is_idle:  # an update competes for the cores and the GIL, and that delay is not the network's
            self._idle_seconds += time.monotonic() - started

    def wake(self) -> None:
        self._server.wake()

    def serve(self) -> None:
        """Handles the messages that have arrived, and sends heartbeats, credits and evaluation requests."""
        self.scheduler.note_learner_busy(time.monotonic() - self._served_at - self._idle_seconds)
        self._idle_seconds = 0.0
        for peer, frames in self._server.receive():
            actor = self._by_peer.get(peer)
            try:
                if actor:
                    self._handle(actor, self._server.decode(peer, frames, self._codec, self._max_bytes))
                else:
                    self._handle_outsider(peer, self._server.decode(peer, frames, None, self._max_bytes))
            except ProtocolError as error:
                self._refuse(peer, actor, error)
        self._discard_stale()
        self._served_at = now = time.monotonic()
        if now - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat_at = now
            frames = encode(HEARTBEAT)
            for actor in list(self._by_peer.values()):
                self._send(actor, frames)
        for number, credit in self.scheduler.grant(now):
            self._send_credit(number, credit)
            self.first_credit_at = self.first_credit_at or now
        for number, serial, request in self.evaluations.assign(self._ready, now):
            if actor := self._by_number.get(number):
                self._send_calls(actor)
                self._send(actor, encode(request.to_message(serial)))
            else:  # an earlier send in this round found it gone
                self.evaluations.leave(number)

    def discard_queued(self) -> None:
        """At the end of a run, counts the steps that were never trained on as discarded."""
        self.scheduler.remove_older_than(math.inf)
        self.stats.discard_queued()
        self.prepared_fragments = 0

    def send_finish(self) -> None:
        """Tells every actor that the run is over, also those that have not joined yet."""
        finish = encode(FINISH)
        for peer in {*self._by_peer, *(peer for peer, _ in self._server.receive())}:
            self._server.send(peer, finish)

    def metric_values(self) -> MetricValues:
        refused_connections, refused_frames = self._server.refusals
        return {
            "actors_connected": self.size,
            "actors_wanted": self._rank_info.share(self._config.actors),
            "actors_overdue": self.scheduler.overdue,
            "actors_lost": self._joined - self.size,
            **({} if self.demand.max_lag is None else {"max_lag": self.demand.max_lag}),
            "refused_messages": self.stats.refusals.count + refused_frames,
            "refused_connections": refused_connections,
            "queue_depth": self.scheduler.queue_depth + self.prepared_fragments,
            "received_bytes": self._server.bytes_received,
            "sent_bytes": self._server.bytes_sent,
            **self.stats.metric_values(),
            **({"recorded_episodes": self._episode_writer.episodes} if self._episode_writer else {}),
        }

    def _is_required(self, number: int) -> bool:
        return self._config.deterministic and number < self._config.actors

    def _admit(self, peer: bytes, hello: Hello) -> None:
        """Gives the actor a number, a slot and seeds that no actor of another rank has."""
        config, rank_info = self._config, self._rank_info
        slot = min(set(range(self.size + 1)) - {actor.slot for actor in self._by_peer.values()})
        number, global_slot = (own * rank_info.size + rank_info.rank for own in (self._joined, slot))
        actor = ActorEntry(peer, number, printable(hello.name[:100]), slot)
        self._by_peer[peer] = self._by_number[number] = actor
        self._joined += 1
        log.info("%s joined.", actor)
        seed = actor_seed(config, self._starts, number)
        welcome = Welcome(config.plain(), self._spaces.model_dump(), number, seed, global_slot, self._code)
        self._send(actor, encode(welcome.to_message()))

    def _send(self, actor: ActorEntry, frames: Sequence[object]) -> None:
        if actor.peer in self._by_peer and not self._server.send(actor.peer, frames):
            outlook = "" if self._config.deterministic else " The run goes on without it."
            log.warning("%s is gone.%s", actor, outlook)
            actor.is_gone = True
            self._remove(actor)

    def _remove(self, actor: ActorEntry) -> None:
        """In a deterministic run no other actor takes over, since those batches would not be repeatable."""
        del self._by_peer[actor.peer], self._by_number[actor.number]
        self._departed.append(actor)
        self._server.forget(actor.peer)
        self._ready.discard(actor.number)
        self.evaluations.leave(actor.number)
        if self._is_required(actor.number):
            self.has_lost_required_actor = True
        else:
            self.scheduler.leave(actor.number)

    def _discard_stale(self) -> None:
        """Drops the fragments that would be more than `max_lag` versions old at the next update."""
        scheduler, max_lag = self.scheduler, self.demand.max_lag
        if max_lag is not None and (
            stale := scheduler.remove_older_than(self._version + scheduler.in_training - max_lag)
        ):
            self.stats.discard_stale(stale)

    def _handle(self, actor: ActorEntry, message: Message) -> None:
        match message.kind:
            case "fragment":
                delivery = Delivery.from_message(message, actor.number)
                # An actor that shares memory is this user's, and has checked each observation already.
                self.spec.check(delivery.fragment, has_finite_observations=message.shared_bytes > 0)
                self._accept(actor, delivery)
            case "ready":
                self._ready.add(actor.number)
                if self._is_required(actor.number) or not self._config.deterministic:
                    self.scheduler.join(actor.number)
            case "episodes" if self._episode_writer:
                self._episode_writer.add(message.arrays)
            case "evaluation":
                self.evaluations.answer(actor.number, *EvalResult.from_message(message))
            case "failure":
                self.stats.note_failure(str(actor), text := Failure.from_message(message).text)
                self.evaluations.leave(actor.number, text)
                self._remove(actor)
            case _:
                raise ProtocolError(f"{message.kind!r} is not a message that an actor sends")

    def _accept(self, actor: ActorEntry, delivery: Delivery) -> None:
        fragment, spent = delivery.fragment, delivery.seconds.get
        if fragment.version > actor.version:
            raise ProtocolError("a fragment claims a policy version that its actor was never sent")
        work = max(spent("policy", 0.0) + spent("env", 0.0), 1e-6)
        overhead = spent("send", 0.0) + spent("evaluate", 0.0)
        transit = self.scheduler.redeem(
            actor.number, delivery.credit, fragment, work, time.monotonic(), overhead, spent("env", 0.0)
        )
        self.stats.note_delivery(delivery, transit)

    def _departed_actor(self, peer: bytes) -> ActorEntry | None:
        return next((actor for actor in reversed(self._departed) if actor.peer == peer), None)

    def _handle_outsider(self, peer: bytes, message: Message) -> None:
        """Takes a hello, or the error of an actor that was found gone before its last message was read."""
        if message.kind == "failure" and (actor := self._departed_actor(peer)) and actor.is_gone:
            self.stats.note_failure(str(actor), Failure.from_message(message).text)
            return
        if message.kind != "hello":
            raise ProtocolError(f"it sent {message.kind!r} before a hello")
        self._admit(peer, Hello.from_message(message))
        if peer in self._by_peer:
            padding = ALIGNMENT * len(self.spec.largest_arrays())
            self._server.share_memory(peer, max_fragment_bytes(self.spec) + padding)
        self._warn_of_surplus()

    def _warn_of_surplus(self) -> None:
        """Warns when the first actor joins for which there is no work."""
        if (max_lag := self.demand.max_lag) is None:
            return
        actors = (self.size - 1) * self._rank_info.size + self._rank_info.rank + 1
        if 0 < actors - (window := self.demand.fragments * (max_lag + 1)) <= self._rank_info.size:
            log.warning(
                "%d actors are connected, but the batch and lag leave work for only %d at a time. To share "
                "the batch among all, give the learner actors=%d and leave envs_per_actor unset.",
                *(actors, window, actors),
            )

    def _refuse(self, peer: bytes, actor: ActorEntry | None, error: ProtocolError) -> None:
        if not actor and self._departed_actor(peer):
            return  # its last messages may come after the news that it is gone
        self.stats.refusals.warn(f"{actor or 'A peer'} was refused: {error}.")
        if actor or isinstance(error, VersionError):
            self._server.send(peer, encode(Refusal(str(error)).to_message()))
        if actor:
            self._remove(actor)

    def _send_calls(self, actor: ActorEntry) -> None:
        if actor.calls < (calls := self.calls).count:
            self._send(actor, encode(calls_message(calls.between(actor.calls).to_json())))
            actor.calls = calls.count

    def _send_credit(self, number: int, credit: int) -> None:
        if (actor := self._by_number.get(number)) is None:
            return  # an earlier send in this round found it gone
        self._send_calls(actor)
        if actor.version != self._version:
            for version in self._opponents.keys() - actor.opponents:
                self._send(actor, encode(opponent_message(self._opponents[version])))
            actor.version, actor.opponents = self._version, frozenset(self._opponents)
            self._send(actor, self._parameter_frames)
        self._send(actor, encode(Credit(credit).to_message()))


def actor_seed(config: Config, starts: int, number: int) -> int:
    """The first of an actor's seeds, which no other actor has in this or another start of the run."""
    first = int(np.random.default_rng([config.seed, starts]).integers(MAX_FIRST_SEED))
    return (first + number * config.envs_per_actor) % MAX_FIRST_SEED


def open_server(config: Config, spaces: Spaces, local_actors: bool, rank_info: RankInfo) -> Server:
    keys = LearnerKeys.read(config.keys) if config.keys else None
    address = None if local_actors and not config.listen else _tcp_address(config, rank_info)
    server = Server(address, keys, actor_limits(config, spaces, run_layout(config, spaces)), local_actors)
    if server.address and not (keys or server.address.is_loopback):
        log.warning("Whoever can reach %s can join this run. Use a network you trust.", server.address)
    return server


def max_fragment_bytes(spec: FragmentSpec) -> int:
    return sum(array.nbytes for array in spec.largest_arrays())


def actor_limits(config: Config, spaces: Spaces, layout: RunLayout) -> Limits:
    """For each credit that it holds, an actor sends a fragment, and with `record` its steps in chunks."""
    spec, demand = layout
    arrays = max_fragment_bytes(spec)
    per_credit = arrays + MAX_ACTOR_HEADER_BYTES
    if config.record:
        chunks = chunk_spec(config, spaces, AgentSpec(config, spaces))
        columns = (*chunks.columns.values(), *PIECE_COLUMNS.values(), *chunks.final_columns.values())
        steps = (spec.length + max(spec.ahead.values(), default=0)) * spec.envs
        per_credit += steps * sum(one.nbytes for one in columns)
        arrays = max(arrays, max_chunk_bytes(chunks))
    return Limits(arrays, max_credits(demand) * per_credit)


def linger_seconds(config: Config, local_actors: bool) -> float:
    if config.linger_seconds is None:
        return 0.0 if local_actors else _LINGER_SECONDS
    return config.linger_seconds


def answer_late_actors(server: Server, seconds: float, must_stop: Callable[[], bool]) -> None:
    """Tells the actors that are waiting for a learner, or just starting, that the run is over."""
    deadline, finish = time.monotonic() + seconds, encode(FINISH)
    while time.monotonic() < deadline and not must_stop():
        heartbeat.beat()
        server.wait(_LINGER_TICK_SECONDS)
        for peer, _ in server.receive():
            server.send(peer, finish)


def _tcp_address(config: Config, rank_info: RankInfo) -> Address:
    host, port = Address.parse(config.listen) if config.listen else Address("127.0.0.1", _DEFAULT_PORT)
    return Address(host, rank_info.port(port, "listen"))
