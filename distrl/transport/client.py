"""The actor's end: one connection to one incarnation of the learner."""

import contextlib
from collections import deque
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from distrl.core import pulse
from distrl.core.errors import ProtocolError, RunError
from distrl.core.parameters import Parameters
from distrl.core.specs import Array
from distrl.transport.address import Address
from distrl.transport.compression import Codec
from distrl.transport.keys import ActorKeys, public_key
from distrl.transport.messages import Credit, EvalRequest, Hello, Refusal, Welcome, read_parameters
from distrl.transport.shared_memory import ActorMemory, open_memory
from distrl.transport.sockets import HANDSHAKE_FAILURES, open_socket, receive_waiting, send_frames
from distrl.transport.wire import MAX_ARRAY_BYTES, Message, decode, encode, encode_shared

_RECEIVE_QUEUE = 100_000  # half a day of heartbeats, for an actor that is deep in one fragment
_CONNECT_MS = 4000
# ZeroMQ must not reconnect, or what is queued for this learner would reach the next. With reconnection turned
# off it drops unread messages, among them the last word.
_NEVER_MS = 2**30


class LearnerLost(Exception):
    """The connection broke. Whatever the actor holds belongs to a learner that no longer expects it."""


class HandshakeFailed(LearnerLost):
    def __init__(self, is_denial: bool) -> None:
        self.is_denial = is_denial  # the learner has seen our key, and does not admit it


class RunOver(Exception):
    """The learner has finished."""


class Client:
    def __init__(self, address: Address, keys: ActorKeys | None, name: str) -> None:
        self.bytes_received = self.bytes_sent = 0
        self.parameters: Parameters | None = None
        self.codec: Codec | None = None
        self._address = address
        self._memory: ActorMemory | None = None
        self._welcome: Welcome | None = None
        self._tasks: deque[Credit | tuple[int, EvalRequest]] = deque()
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = socket = open_socket(self._context, zmq.DEALER, address.is_ipv6, MAX_ARRAY_BYTES)
        socket.rcvhwm, socket.sndhwm = _RECEIVE_QUEUE, 0  # credit bounds what we send
        socket.connect_timeout, socket.reconnect_ivl = _CONNECT_MS, _NEVER_MS
        if keys:
            socket.curve_secretkey, socket.curve_publickey = keys.secret, public_key(keys.secret)
            socket.curve_serverkey = keys.learner
        self._endings = socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | HANDSHAKE_FAILURES
        )
        self._poller = zmq.Poller()
        for watched in (socket, self._endings):
            self._poller.register(watched, zmq.POLLIN)
        socket.connect(str(address))
        self.send(Hello(name).to_message())

    def welcome(self) -> Welcome | None:
        """Waits for it for up to a second."""
        self._read_one(wait=True)
        return self._welcome

    def next_task(self, newest: bool) -> Credit | tuple[int, EvalRequest]:
        """Waits for one. With a credit, `parameters` are the newest, or those that were sent with it."""
        while not self._tasks:
            self._read_one(wait=True)
        while newest and self._read_one(wait=False):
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
            send_frames(self._socket, frames)
        self.bytes_sent += sum(map(len, frames)) + shared_bytes

    def send_last(self, message: Message) -> None:
        """Send a message that `close` will wait for, briefly."""
        self._socket.linger = 2000
        self.send(message)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._endings.close(0)
        self._socket.close()
        self._context.term()

    def _read_one(self, wait: bool) -> bool:
        pulse.beat()
        # The timeout lets Python run its signal handlers on every platform.
        ready = dict(self._poller.poll(1000 if wait else 0))
        # Messages come first: the learner's last word before it closes may be that the run is over.
        frames = receive_waiting(self._socket)
        if frames is None:
            if self._endings in ready:
                event = recv_monitor_message(self._endings)["event"]
                if event & HANDSHAKE_FAILURES:
                    raise HandshakeFailed(event == zmq.EVENT_HANDSHAKE_FAILED_AUTH)
                raise LearnerLost
            return False
        self.bytes_received += sum(map(len, frames))
        try:
            self._handle(decode(frames))
        except ProtocolError as error:
            raise RunError(f"Cannot work with the learner at {self._address}: {error}.") from None
        return True

    def _handle(self, message: Message) -> None:
        match message.kind:
            case "welcome":
                self._welcome = Welcome.from_message(message)
            case "memory" if self._address.is_local:
                self._memory = open_memory(message.get("path", str))
            case "parameters":
                self.parameters = read_parameters(message)
            case "credit":
                self._tasks.append(Credit.from_message(message))
            case "evaluate":
                self._tasks.append(EvalRequest.from_message(message))
            case "finish":
                raise RunOver
            case "refusal":
                raise ProtocolError(f"it refused this actor, because {Refusal.from_message(message).reason}")
