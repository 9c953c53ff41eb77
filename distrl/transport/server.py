"""The learner's end: a private socket for the actors that it starts, and a TCP socket for all others."""

import contextlib
import os
import secrets
import socket as os_socket
from collections.abc import Iterator, Sequence
from typing import Any

import zmq

from distrl.core.errors import InputError
from distrl.core.processes import allow_open_files
from distrl.transport.address import Address
from distrl.transport.authenticator import Authenticator
from distrl.transport.compression import Codec
from distrl.transport.keys import LearnerKeys
from distrl.transport.messages import memory_message
from distrl.transport.shared_memory import LearnerMemory
from distrl.transport.sockets import Socket, open_socket, receive_waiting, send_frames
from distrl.transport.wire import MAX_HEADER_BYTES, Message, decode, encode

_LINGER_MS = 1000  # time for the last messages to leave
_MOST_AT_ONCE = 10_000  # a flood must not keep the learner from its other work
_BACKLOG = 4096  # after a restart, all actors connect at once
_TCP, _LOCAL = b"t", b"l"  # a peer's name starts with its socket's


class Server:
    def __init__(
        self,
        address: Address | None,
        keys: LearnerKeys | None = None,
        frame_limit: int = 0,
        has_local_socket: bool = False,
    ) -> None:
        """ZeroMQ closes a connection on reading the length of a frame that is over the limit."""
        allow_open_files()
        self.bytes_received = self.bytes_sent = 0
        self._memories: dict[bytes, LearnerMemory] = {}  # by peer
        self.authenticator: Authenticator | None = None
        self._frame_limit = max(frame_limit, MAX_HEADER_BYTES)
        self._context: zmq.Context[Any] = zmq.Context()
        self._sockets: dict[bytes, Socket] = {}
        self._wakes, self._waker = os_socket.socketpair()
        self._waker.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(self._wakes.fileno(), int(zmq.POLLIN))
        self.address = self._bind_tcp(address, keys) if address else None
        self.local_address = self._bind_local() if has_local_socket else None

    @property
    def refusals(self) -> tuple[int, int]:
        """The connections and the frames that ZeroMQ has refused."""
        guard = self.authenticator
        return (guard.refused_connections.count, guard.refused_frames.count) if guard else (0, 0)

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
        for kind, socket in self._sockets.items():
            for _ in range(_MOST_AT_ONCE):
                if (frames := receive_waiting(socket)) is None:
                    break
                self.bytes_received += sum(map(len, frames[1:]))
                yield kind + frames[0], frames[1:]

    def decode(self, peer: bytes, frames: Sequence[Any], codec: Codec | None, most_bytes: int) -> Message:
        message = decode(frames, codec, most_bytes, self._memories.get(peer))
        self.bytes_received += message.shared_bytes
        return message

    def send(self, peer: bytes, frames: Sequence[Any]) -> bool:
        """Never blocks. False if the peer is gone, or so far behind that its queue is full."""
        try:
            send_frames(self._sockets[peer[:1]], [peer[1:], *frames])
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        self.bytes_sent += sum(map(len, frames))
        return True

    def share_memory(self, peer: bytes, message_bytes: int) -> None:
        """If the peer is local. It lasts until `forget`."""
        if peer.startswith(_LOCAL):
            self._memories[peer] = memory = LearnerMemory(message_bytes)
            self.send(peer, encode(memory_message(memory.path)))

    def forget(self, peer: bytes) -> None:
        if memory := self._memories.pop(peer, None):
            memory.close()

    def close(self) -> None:
        if self.authenticator:
            self.authenticator.close()
        for socket in self._sockets.values():
            socket.close(_LINGER_MS)
        self._context.term()
        self._wakes.close()
        self._waker.close()
        for peer in list(self._memories):
            self.forget(peer)

    def _open(self, kind: bytes, is_ipv6: bool) -> Socket:
        socket = self._sockets[kind] = open_socket(self._context, zmq.ROUTER, is_ipv6, self._frame_limit)
        socket.backlog = _BACKLOG
        socket.router_mandatory = True  # sending to a peer that is gone fails, which is how we know
        self._poller.register(socket, int(zmq.POLLIN))
        return socket

    def _bind_tcp(self, address: Address, keys: LearnerKeys | None) -> Address:
        socket = self._open(_TCP, address.is_ipv6)
        self.authenticator = Authenticator(self._context, socket, keys)
        try:
            # ZeroMQ binds to numbers and interfaces only.
            host = address.host if address.host[0] in "*[" else os_socket.gethostbyname(address.host)
            socket.bind(f"tcp://{host}:{address.port or '*'}")
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            self.close()
            raise InputError(
                f"listen: cannot bind {address}: {error}. Choose a free port on an address of this machine."
            ) from None
        bound = Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self.authenticator.port = bound.port
        return bound

    def _bind_local(self) -> Address:
        """An abstract Unix socket has no path that could be too long, or be left behind by a kill."""
        socket, address = self._open(_LOCAL, False), Address(f"@distrl-{secrets.token_hex(8)}", 0)
        socket.set(zmq.IPC_FILTER_UID, os.geteuid())  # by what the kernel says of the peer
        socket.bind(str(address))
        return address
