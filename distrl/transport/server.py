"""The learner's end: a private socket for the actors that it starts, and a TCP socket for all others."""

import contextlib
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import zmq

from distrl.core.errors import ProtocolError
from distrl.core.processes import allow_open_files
from distrl.transport.address import HAS_LOCAL_SOCKETS, Address
from distrl.transport.compression import Codec
from distrl.transport.keys import LearnerKeys, ThrowawayKeys
from distrl.transport.listener import Limits, Listener
from distrl.transport.messages import memory_message
from distrl.transport.shared_memory import LearnerMemory
from distrl.transport.wire import MAX_ACTOR_HEADER_BYTES, Message, decode, encode

_PUBLIC, _PRIVATE = b"t", b"l"  # a peer's name starts with its socket's
_NO_ARRAYS = Limits()


class Server:
    def __init__(
        self,
        address: Address | None,
        keys: LearnerKeys | None = None,
        limits: Limits = _NO_ARRAYS,
        has_private_socket: bool = False,
    ) -> None:
        allow_open_files()
        self.bytes_received = self.bytes_sent = 0
        self.address: Address | None = None
        self.private_address: Address | None = None
        self.private_keys: bytes | None = None  # that an actor needs there
        self._memories: dict[bytes, LearnerMemory] = {}  # by peer
        self._listeners: dict[bytes, Listener] = {}
        self._poller = zmq.Poller()
        if address:
            self.address = self._add(_PUBLIC, Listener(address, keys, limits))
        if has_private_socket and HAS_LOCAL_SOCKETS:
            # An abstract Unix socket has no path that could be too long, or be left behind by a kill.
            name = f"@distrl-{secrets.token_hex(8)}"
            self.private_address = self._add(_PRIVATE, Listener(Address(name, 0), None, limits))
        elif has_private_socket:
            throwaway = ThrowawayKeys()
            self.private_address = self._add(_PRIVATE, Listener(Address("127.0.0.1", 0), throwaway, limits))
            self.private_keys = throwaway.for_actors
        self._wakes, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poller.register(self._wakes.fileno(), int(zmq.POLLIN))

    @property
    def refusals(self) -> tuple[int, int]:
        """The connections that were not let in, and those that were cut off for what they sent."""
        listeners = self._listeners.values()
        return (
            sum(one.authenticator.refusals.count for one in listeners if one.authenticator),
            sum(one.meter.refusals.count for one in listeners),
        )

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
        for kind, listener in self._listeners.items():
            for name, frames in listener.receive():
                self.bytes_received += sum(map(len, frames))
                yield kind + name, frames

    def decode(self, peer: bytes, frames: Sequence[Any], codec: Codec | None, max_bytes: int) -> Message:
        if len(frames[0]) > MAX_ACTOR_HEADER_BYTES:
            raise ProtocolError(f"a message's header is larger than {MAX_ACTOR_HEADER_BYTES:,} bytes")
        message = decode(frames, codec, max_bytes, self._memories.get(peer))
        self.bytes_received += message.shared_bytes
        return message

    def send(self, peer: bytes, frames: Sequence[Any]) -> bool:
        """Never blocks. False if the peer is gone, or so far behind that its queue is full."""
        if is_sent := self._listeners[peer[:1]].send(peer[1:], frames):
            self.bytes_sent += sum(map(len, frames))
        return is_sent

    def share_memory(self, peer: bytes, message_bytes: int) -> None:
        """If the peer is local. It lasts until `forget`."""
        if self._listeners[peer[:1]].address.is_local:
            self._memories[peer] = memory = LearnerMemory(message_bytes)
            self.send(peer, encode(memory_message(memory.path)))

    def forget(self, peer: bytes) -> None:
        if memory := self._memories.pop(peer, None):
            memory.close()

    def close(self) -> None:
        for listener in self._listeners.values():
            listener.close()
        self._wakes.close()
        self._waker.close()
        for peer in list(self._memories):
            self.forget(peer)

    def _add(self, kind: bytes, listener: Listener) -> Address:
        self._listeners[kind] = listener
        self._poller.register(listener.socket, int(zmq.POLLIN))
        return listener.address
