"""The learner's end: one socket for all actors."""

import contextlib
import socket as os_socket
from collections.abc import Iterator, Sequence
from typing import Any

import zmq

from distrl.core.errors import InputError
from distrl.core.processes import allow_open_files
from distrl.transport.address import Address
from distrl.transport.authenticator import Authenticator
from distrl.transport.keys import LearnerKeys
from distrl.transport.sockets import open_socket, receive_waiting, send_frames
from distrl.transport.wire import MAX_HEADER_BYTES

_LINGER_MS = 1000  # time for the last messages to leave
_MOST_AT_ONCE = 10_000  # a flood must not keep the learner from its other work
_BACKLOG = 4096  # after a restart, the whole fleet knocks at once


class Server:
    def __init__(self, address: Address, keys: LearnerKeys | None = None, frame_limit: int = 0) -> None:
        """ZeroMQ closes a connection on reading the length of a frame that is over the limit."""
        allow_open_files()
        self.bytes_received = self.bytes_sent = 0
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = open_socket(
            self._context, zmq.ROUTER, address.is_ipv6, max(frame_limit, MAX_HEADER_BYTES)
        )
        self._socket.backlog = _BACKLOG
        self._poller = zmq.Poller()
        self._poller.register(self._socket, int(zmq.POLLIN))
        self._wakes, self._waker = os_socket.socketpair()
        self._waker.setblocking(False)
        self._poller.register(self._wakes.fileno(), int(zmq.POLLIN))
        self.authenticator = Authenticator(self._context, self._socket, keys)
        self._socket.router_mandatory = True  # sending to a peer that is gone fails, which is how we know
        try:
            # ZeroMQ binds to numbers and interfaces only.
            host = address.host if address.host[0] in "*[" else os_socket.gethostbyname(address.host)
            self._socket.bind(f"tcp://{host}:{address.port or '*'}")
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            self.close()
            raise InputError(
                f"listen: cannot bind {address}: {error}. Choose a free port on an address of this machine."
            ) from None
        self.address = Address.parse(self._socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self.authenticator.port = self.address.port

    def wait(self, timeout: float) -> None:
        """Up to `timeout` seconds, until a message is there or `wake` is called."""
        if self._wakes.fileno() in dict(self._poller.poll(round(timeout * 1000))):
            self._wakes.recv(4096)

    def wake(self) -> None:
        """The one method that any thread may call."""
        with contextlib.suppress(BlockingIOError):  # enough are waiting
            self._waker.send(b"\0")

    def receive(self) -> Iterator[tuple[bytes, list[memoryview]]]:
        """The sender and frames of each message that is there."""
        for _ in range(_MOST_AT_ONCE):
            if (frames := receive_waiting(self._socket)) is None:
                return
            self.bytes_received += sum(map(len, frames[1:]))
            yield bytes(frames[0]), frames[1:]

    def send(self, peer: bytes, frames: Sequence[Any]) -> bool:
        """Never blocks. False if the peer is gone, or so far behind that its queue is full."""
        try:
            send_frames(self._socket, [peer, *frames])
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        self.bytes_sent += sum(map(len, frames))
        return True

    def close(self) -> None:
        self.authenticator.close()
        self._socket.close(_LINGER_MS)
        self._context.term()
        self._wakes.close()
        self._waker.close()
