"""The learner's side of the conversation with its actors."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment
from distrl.core.parameters import Parameters
from distrl.core.spaces import Spaces
from distrl.runtime.blueprint import Blueprint
from distrl.runtime.config.schema import Config
from distrl.runtime.door import most_message_bytes
from distrl.runtime.intake import Intake
from distrl.runtime.judging.archivist import Archivist
from distrl.telemetry.catalog import Figures
from distrl.transport.compression import find_codec
from distrl.transport.credit import Ledger, LockstepLedger
from distrl.transport.hub import Hub
from distrl.transport.messages import Credit, Delivery, Verdict, Welcome, parameters_message
from distrl.transport.wire import Message, VersionError, decode, encode

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_REMEMBERED_LEAVERS = 4096
_SEED_RANGE = 2**31 - 2**17  # an actor's last seed still fits the 32-bit integer that some simulators take


@dataclass
class _Member:
    number: int
    name: str
    seat: int
    version: int = -1  # of the parameters last sent to it

    def __str__(self) -> str:
        return f"Actor {self.number} ({self.name})"


class Fleet:
    def __init__(
        self,
        hub: Hub,
        config: Config,
        spaces: Spaces,
        starts: int,
        archivist: Archivist | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.intake = Intake()
        self.first_credit_at: float | None = None
        self._hub, self._archivist = hub, archivist
        self._config, self._rank, self._ranks = config, rank, ranks
        self._spaces = spaces
        parts = Blueprint(config, spaces)
        self._spec, self._demand = parts.fragment_spec, parts.algorithm.demand()
        self._codec, self._most_bytes = find_codec(config.compression), most_message_bytes(config, self._spec)
        lockstep = config.deterministic
        self.ledger = LockstepLedger(self._demand, config.actors) if lockstep else Ledger(self._demand)
        self._members: dict[bytes, _Member] = {}
        self._peers: dict[int, bytes] = {}
        self._leavers: deque[bytes] = deque(maxlen=_REMEMBERED_LEAVERS)
        self._joined = 0
        self._taken: list[Fragment] = []
        self._served_at = time.monotonic()
        self._first_seed = int(np.random.default_rng([config.seed, starts]).integers(_SEED_RANGE))
        self._version = -1
        self._parameter_frames: list[object] = []
        self._heartbeat_at = 0.0
        self._next_evaluation = 0  # in steps
        self._wants_evaluation = False

    @property
    def size(self) -> int:
        return len(self._members)

    def publish(self, parameters: Parameters, env_steps: int = 0) -> None:
        """Parameters travel with the next credit, so versions that an actor would skip are never sent."""
        self._version = parameters.version
        self._parameter_frames = encode(parameters_message(parameters))
        if (every := self._config.eval_every) and env_steps >= self._next_evaluation:
            self._next_evaluation, self._wants_evaluation = (env_steps // every + 1) * every, True
        self.serve(0.0)

    def next_batch(self, timeout: float) -> list[Fragment] | None:
        """The fragments for one update, or None if they are not all here after the next messages."""
        if not self.has_batch():
            self.serve(timeout)
            if not self.has_batch():
                return None
        return self.take()

    def has_batch(self) -> bool:
        return self.ledger.has_batch(time.monotonic())

    def take(self) -> list[Fragment]:
        batch = self.ledger.take()
        self._taken += batch
        return batch

    def note_trained(self) -> None:
        """Until this call, the steps that were taken count as queued."""
        self.intake.note_trained(self._taken)
        self._taken = []

    def serve(self, timeout: float) -> None:
        self.ledger.note_away(time.monotonic() - self._served_at)
        for peer, frames in self._hub.receive(timeout):
            try:
                codec = self._codec if peer in self._members else None
                self._handle(peer, decode(frames, codec, self._most_bytes))
            except ProtocolError as error:
                self._refuse(peer, error)
        if (max_lag := self._demand.max_lag) is not None:
            self.intake.discard("stale", self.ledger.remove_older_than(self._version - max_lag))
        self._served_at = now = time.monotonic()
        if now - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat_at = now
            self._tell_all(Message("heartbeat"))
        for number, credit in self.ledger.grant(now):
            self._send_credit(number, credit)
            self.first_credit_at = self.first_credit_at or now

    def close_books(self) -> None:
        self.intake.discard("run_ended", self._taken + self.ledger.remove_older_than(math.inf))
        self._taken = []

    def dismiss(self) -> None:
        """Tell every actor that the run is over, those still at the door too."""
        finish = encode(Message("finish"))
        for peer in {*self._members, *(peer for peer, _ in self._hub.receive(0.0))}:
            self._hub.send(peer, finish)

    def figures(self) -> Figures:
        return {
            "actors_connected": self.size,
            "actors_wanted": len(range(self._rank, self._config.actors, self._ranks)),
            "actors_overdue": self.ledger.overdue,
            "actors_lost": self._joined - self.size,
            **({} if self._demand.max_lag is None else {"max_lag": self._demand.max_lag}),
            "refused_messages": self.intake.refusals.count + self._hub.gate.refused_frames.count,
            "refused_connections": self._hub.gate.refused_connections.count,
            "queue_depth": self.ledger.queue_depth,
            "received_bytes": self._hub.bytes_received,
            "sent_bytes": self._hub.bytes_sent,
            **self.intake.figures(),
            **({"recorded_episodes": self._archivist.episodes} if self._archivist else {}),
        }

    def _handle(self, peer: bytes, message: Message) -> None:
        member = self._members.get(peer)
        if member is None:
            if message.kind == "hello":
                self._admit(peer, message.get("name", str))
            elif peer not in self._leavers:  # whose last messages may come after the news that it is gone
                raise ProtocolError(f"it sent {message.kind!r} before a hello")
        elif message.kind == "ready":
            self.ledger.join(member.number)
        elif message.kind == "fragment":
            self._accept(member, Delivery.from_message(message, member.number))
        elif message.kind == "episodes" and self._archivist:
            self._archivist.add(message.arrays)
        elif message.kind == "evaluation":
            self.intake.note_evaluation(Verdict.from_message(message))
        elif message.kind == "failure":
            self.intake.note_failure(str(member), message.get("text", bytes).decode(errors="replace"))
            self._remove(peer)
        else:
            raise ProtocolError(f"{message.kind!r} is not a message that an actor sends")

    def _admit(self, peer: bytes, name: str) -> None:
        config = self._config
        seat = min(set(range(self.size + 1)) - {member.seat for member in self._members.values()})
        number, shared_seat = (own * self._ranks + self._rank for own in (self._joined, seat))
        member = _Member(number, "".join(filter(str.isprintable, name[:100])), seat)
        self._members[peer], self._peers[member.number] = member, peer
        self._joined += 1
        first_seed = (self._first_seed + member.number * config.envs_per_actor) % _SEED_RANGE
        welcome = Welcome(config.plain(), self._spaces.model_dump(), member.number, first_seed, shared_seat)
        log.info("%s joined.", member)
        fleet, max_lag = (self.size - 1) * self._ranks + self._rank + 1, self._demand.max_lag
        if (
            max_lag is not None
            and 0 < fleet - (window := self._demand.fragments * (max_lag + 1)) <= self._ranks
        ):
            log.warning(
                "%d actors are connected, but the batch and lag leave work for only %d at a time. To share "
                "the batch among all, give the learner actors=%d and leave envs_per_actor unset.",
                *(fleet, window, fleet),
            )
        self._send(peer, encode(welcome.to_message()))

    def _accept(self, member: _Member, delivery: Delivery) -> None:
        fragment, spent = delivery.fragment, delivery.seconds.get
        self._spec.check(fragment)
        if fragment.version > member.version:
            raise ProtocolError("a fragment claims a policy version that its actor was never sent")
        work = max(spent("policy", 0.0) + spent("env", 0.0), 1e-6)
        errands = spent("send", 0.0) + spent("evaluate", 0.0)
        transit = self.ledger.redeem(
            member.number, delivery.credit, fragment, work, time.monotonic(), errands
        )
        self.intake.note_delivery(delivery, transit)

    def _refuse(self, peer: bytes, error: ProtocolError) -> None:
        member = self._members.get(peer)
        self.intake.refusals.warn(f"{member or 'A peer'} was refused: {error}.")
        if member or isinstance(error, VersionError):
            self._hub.send(peer, encode(Message("refusal", {"reason": str(error)[:1000]})))
            self._remove(peer)

    def _send_credit(self, number: int, credit: int) -> None:
        if (peer := self._peers.get(number)) is None:
            return  # an earlier send in this round found it gone
        member = self._members[peer]
        if member.version != self._version:
            member.version = self._version
            self._send(peer, self._parameter_frames)
        self._send(peer, encode(Credit(credit, self._wants_evaluation).to_message()))
        self._wants_evaluation = False

    def _tell_all(self, message: Message) -> None:
        frames = encode(message)
        for peer in list(self._members):
            self._send(peer, frames)

    def _send(self, peer: bytes, frames: list[object]) -> None:
        if peer in self._members and not self._hub.send(peer, frames):
            log.warning("%s is gone. The run goes on without it.", self._members[peer])
            self._remove(peer)

    def _remove(self, peer: bytes) -> None:
        if member := self._members.pop(peer, None):
            del self._peers[member.number]
            self._leavers.append(peer)
            self.ledger.leave(member.number)
            if self._config.deterministic:
                log.warning("With an actor lost, this run will not repeat bit for bit.")
