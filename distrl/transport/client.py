"""The actor's end: one connection to one learner process."""

import contextlib
from collections import deque
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from distrl.core import heartbeat
from distrl.core.errors import ProtocolError, RunError
from distrl.core.parameters import MAX_OPPONENTS, Parameters
from distrl.core.specs import Array
from distrl.transport.address import Address
from distrl.transport.compression import Codec
from distrl.transport.keys import ActorKeys, public_key
from distrl.transport.messages import Credit, EvalRequest, Hello, Refusal, Welcome, read_parameters
from distrl.transport.shared_memory import ActorMemory, open_memory
from distrl.transport.sockets import (
    HANDSHAKE_FAILURES,
    PIECE_BYTES,
    bytes_received,
    join_pieces,
    open_context,
    open_handle,
    open_socket,
    peer_is_same_user,
    receive_frames,
    send_frames,
    split_frames,
)
from distrl.transport.wire import (
    MAX_ARRAY_BYTES,
    MAX_FRAMES,
    MAX_HEADER_BYTES,
    Message,
    decode,
    encode,
    encode_shared,
)

_RECEIVE_QUEUE = 100_000  # half a day of heartbeats, for an actor that is deep in one fragment
_MAX_RECEIVED_FRAMES = MAX_FRAMES + 2 * MAX_ARRAY_BYTES // PIECE_BYTES  # weights, and statistics
_MAX_BYTES_BEFORE_WELCOME = MAX_HEADER_BYTES + (64 << 10)  # in bytes, with the handshake and heartbeats
_METER_MS, _SIGNALS_MS = 20, 1000  # a wait's end lets Python run its signal handlers on every platform
_CONNECT_MS = 4000
# ZeroMQ must not reconnect, or what is queued for this learner would reach the next. With reconnection turned
# off it drops unread messages, among them the one that ends the run.
_NEVER_MS = 2**30


class LearnerLost(Exception):
    """The connection broke. Whatever the actor holds belongs to a learner that no longer expects it."""


class HandshakeFailed(LearnerLost):
    def __init__(self, is_denial: bool) -> None:
        self.is_denial = is_denial  # the learner has seen our key, and does not admit it


class NotALearner(LearnerLost):
    """What answers at the address cannot be our learner. The text says why."""


class RunOver(Exception):
    """The learner has finished."""


class Client:
    def __init__(self, address: Address, keys: ActorKeys | None, name: str) -> None:
        self.bytes_received = self.bytes_sent = 0
        self.parameters: Parameters | None = None
        self.calls: deque[bytes] = deque()  # which the actor must make before its next task
        self.codec: Codec | None = None
        self._address = address
        self._past: dict[int, Parameters] = {}  # the opponents of self-play, by version
        self._memory: ActorMemory | None = None
        self._welcome: Welcome | None = None
        self._tasks: deque[Credit | tuple[int, EvalRequest]] = deque()
        self._descriptor: int | None = None  # ZeroMQ's, once it has connected
        self._has_pieces, self._context = keys is not None, open_context()
        frame_limit = PIECE_BYTES if keys else MAX_ARRAY_BYTES
        self._socket = socket = open_socket(self._context, zmq.DEALER, address.is_ipv6, frame_limit)
        socket.rcvhwm, socket.sndhwm = _RECEIVE_QUEUE, 0  # credit bounds what we send
        socket.connect_timeout, socket.reconnect_ivl = _CONNECT_MS, _NEVER_MS
        if keys:
            socket.curve_secretkey, socket.curve_publickey = keys.secret, public_key(keys.secret)
            socket.curve_serverkey = keys.learner
        self._events = socket.get_monitor_socket(
            zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | HANDSHAKE_FAILURES
        )
        self._poller = zmq.Poller()
        for watched in (socket, self._events):
            self._poller.register(watched, zmq.POLLIN)
        socket.connect(str(address))
        self.send(Hello(name).to_message())

    def welcome(self) -> Welcome | None:
        """Waits briefly for the welcome. Until it is here, the other end may send little."""
        self._read_one(_METER_MS)
        if not self._welcome:
            self._limit_bytes_before_welcome()
        return self._welcome

    def next_task(self, newest: bool) -> Credit | tuple[int, EvalRequest]:
        """Waits for one. With a credit, `parameters` are the newest, or those that were sent with it."""
        while not self._tasks:
            self._read_one(_SIGNALS_MS)
        while newest and self._read_one(0):
            pass
        return self._tasks.popleft()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array to fill and then send, which needs no copy on the way."""
        return self._memory.empty(shape, dtype) if self._memory else np.empty(shape, dtype)

    def send(self, message: Message) -> None:
        if self._memory and message.arrays and (shared := encode_shared(message, self._memory)):
            frames, shared_bytes = shared
        else:
            frames, shared_bytes = encode(message, self.codec), 0
        with contextlib.suppress(zmq.Again):  # the connection has ended, and the next read says how
            send_frames(self._socket, split_frames(frames) if self._has_pieces else frames)
        self.bytes_sent += sum(map(len, frames)) + shared_bytes

    def send_last(self, message: Message) -> None:
        """Send a message that `close` will wait for, briefly."""
        self._socket.linger = 2000
        self.send(message)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close(0)
        self._socket.close()
        self._context.term()

    def _read_one(self, wait_ms: int) -> bool:
        heartbeat.beat()
        ready = dict(self._poller.poll(wait_ms))
        # Once connected, messages come first: the learner's last one may say that the run is over.
        received = None if self._descriptor is None else receive_frames(self._socket, _MAX_RECEIVED_FRAMES)
        if received is None:
            if self._events in ready:
                self._handle_event()
            return False
        frames = [frame.buffer for frame in received]
        frames = join_pieces(frames) if self._has_pieces else frames
        self.bytes_received += sum(map(len, frames))
        try:
            self._handle(decode(frames))
        except ProtocolError as error:
            raise RunError(f"Cannot work with the learner at {self._address}: {error}.") from None
        return True

    def _handle_event(self) -> None:
        event = recv_monitor_message(self._events)
        if event["event"] & HANDSHAKE_FAILURES:
            raise HandshakeFailed(event["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        if event["event"] != zmq.EVENT_CONNECTED:
            raise LearnerLost
        if self._address.is_local:
            self._require_own_user(event["value"])
        self._descriptor = event["value"]

    def _require_own_user(self, descriptor: int) -> None:
        """Any user may take the name of a local socket once its learner has gone."""
        try:
            with open_handle(descriptor) as handle:
                if handle.getpeername() != self._address.host.replace("@", "\0").encode():
                    raise LearnerLost
                if not peer_is_same_user(handle):
                    raise NotALearner("another user listens there")
        except OSError:
            raise LearnerLost from None

    def _limit_bytes_before_welcome(self) -> None:
        if self._descriptor is not None and not self._address.is_local:
            with contextlib.suppress(OSError), open_handle(self._descriptor) as handle:
                if bytes_received(handle) > _MAX_BYTES_BEFORE_WELCOME:
                    raise NotALearner("what answers there sends more than a learner would")

    def _handle(self, message: Message) -> None:
        match message.kind:
            case "welcome":
                self._welcome = Welcome.from_message(message)
            case "memory" if self._address.is_local:
                self._memory = open_memory(message.get("path", str))
            case "parameters":
                self.parameters = read_parameters(message, self._past)
                self._past = {one.parameters.version: one.parameters for one in self.parameters.opponents}
            case "opponent":
                if len(self._past) >= 2 * MAX_OPPONENTS:
                    raise ProtocolError("it sent more opponents than a pool holds")
                opponent = read_parameters(message)
                self._past[opponent.version] = opponent
            case "calls":
                self.calls.append(message.get("calls", bytes))
            case "credit":
                if self.parameters is None:
                    raise ProtocolError("a credit came before any parameters")
                self._tasks.append(Credit.from_message(message))
            case "evaluate":
                self._tasks.append(EvalRequest.from_message(message))
            case "finish":
                raise RunOver
            case "refusal":
                raise ProtocolError(f"it refused this actor, because {Refusal.from_message(message).reason}")
