"""The actor's end: one connection to one incarnation of the learner."""

import logging
import time
from collections import deque
from typing import Any

import zmq

from distrl.core.errors import ProtocolError, RunError
from distrl.core.parameters import Parameters
from distrl.transport.address import Address
from distrl.transport.messages import Credit, Welcome, read_parameters
from distrl.transport.sockets import open_socket, receive_waiting
from distrl.transport.wire import Message, decode, encode

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 30.0
_RECEIVE_QUEUE = 100_000  # more than a day of heartbeats, for an actor that is deep in one fragment


class LearnerLost(Exception):
    """The connection broke. Whatever the actor holds belongs to a learner that no longer expects it."""


class RunOver(Exception):
    """The learner has finished."""


class Link:
    def __init__(self, address: Address) -> None:
        self.bytes_received = self.bytes_sent = 0
        self.parameters: Parameters | None = None
        self._address = address
        self._welcome: Welcome | None = None
        self._credits: deque[Credit] = deque()
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = open_socket(self._context, zmq.DEALER, address)
        self._socket.rcvhwm = _RECEIVE_QUEUE
        self._socket.reconnect_ivl_max = 1000
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._poller = zmq.Poller()
        for socket in (self._socket, self._disconnects):
            self._poller.register(socket, zmq.POLLIN)
        self._socket.connect(str(address))

    def join(self, name: str) -> Welcome:
        """Waits for as long as it takes a learner to appear."""
        self.send(Message("hello", {"name": name}))
        reminded = time.monotonic()
        while self._welcome is None:
            self._read_one(wait=True)
            if time.monotonic() - reminded > _REMINDER_SECONDS:
                log.info("Still waiting for a learner at %s.", self._address)
                reminded = time.monotonic()
        return self._welcome

    def next_credit(self, newest: bool) -> Credit:
        """Waits for the right to send. `parameters` are then the newest, or those sent with the credit."""
        while not self._credits:
            self._read_one(wait=True)
        while newest and self._read_one(wait=False):
            pass
        return self._credits.popleft()

    def send(self, message: Message) -> None:
        frames = encode(message)
        self._socket.send_multipart(frames, copy=False)  # credit keeps the queue short, so this never blocks
        self.bytes_sent += sum(map(len, frames))

    def send_last(self, message: Message) -> None:
        """Send a message that `close` will wait for, briefly."""
        self._socket.linger = 2000
        self.send(message)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnects.close(0)
        self._socket.close()
        self._context.term()

    def _read_one(self, wait: bool) -> bool:
        # The timeout lets Python run its signal handlers on every platform.
        ready = dict(self._poller.poll(1000 if wait else 0))
        # Messages come first: the learner's last word before it closes may be that the run is over.
        frames = receive_waiting(self._socket)
        if frames is None:
            if self._disconnects in ready:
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
            case "parameters":
                self.parameters = read_parameters(message)
            case "credit":
                self._credits.append(Credit.from_message(message))
            case "finish":
                raise RunOver
            case "refusal":
                raise ProtocolError(f"it refused this actor, because {message.get('reason', str)}")
