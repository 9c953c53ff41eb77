"""One socket on which a learner listens, with the checks on who connects and on how much each sends."""

import os
import socket as os_socket
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import zmq

from distrl.core.errors import InputError
from distrl.transport.address import Address
from distrl.transport.authenticator import Authenticator
from distrl.transport.keys import LearnerKeys, ThrowawayKeys
from distrl.transport.meter import MAX_PENDING, Meter
from distrl.transport.sockets import (
    PIECE_BYTES,
    join_pieces,
    open_context,
    open_socket,
    receive_frames,
    send_frames,
    split_frames,
)
from distrl.transport.wire import MAX_ACTOR_HEADER_BYTES, MAX_FRAMES

_LINGER_MS = 1000  # time for the last messages to leave
_MAX_AT_ONCE = 10_000  # a flood must not keep the learner from its other work
_LONGEST_NAME = 255  # of a peer, which may choose its own
_DESCRIPTOR = int(zmq.SRCFD)


class Limits(NamedTuple):
    """In bytes, for one actor."""

    arrays: int = 0  # of one message
    unread: int = 0  # that it may send beyond one message, before the learner has read that

    @property
    def message(self) -> int:
        return self.arrays + MAX_ACTOR_HEADER_BYTES


class Listener:
    def __init__(self, address: Address, keys: LearnerKeys | ThrowawayKeys | None, limits: Limits) -> None:
        self.authenticator: Authenticator | None = None
        self._has_pieces, self._message_limit = keys is not None, limits.message
        self._max_frames = 1 + MAX_FRAMES + limits.message // PIECE_BYTES  # the first names the peer
        frame_limit = min(PIECE_BYTES, limits.message) if keys else limits.message
        self.meter = Meter(frame_limit, limits.message + limits.unread)
        self._context = open_context()  # ZeroMQ has one authenticator for each
        self.socket = open_socket(self._context, zmq.ROUTER, address.is_ipv6, frame_limit)
        self.socket.backlog = MAX_PENDING
        self.socket.router_mandatory = True  # sending to a peer that is gone fails, which is how we know
        # The meter bounds this queue. ZeroMQ aborts the process if a peer whose queue is full hangs up.
        self.socket.rcvhwm = 0
        self.address = self._bind_local(address) if address.is_local else self._bind_tcp(address, keys)

    def receive(self) -> Iterator[tuple[memoryview, list[memoryview]]]:
        """The sender and frames of each message that is there."""
        for _ in range(_MAX_AT_ONCE):
            if (received := receive_frames(self.socket, self._max_frames + 1)) is None:
                self.meter.note_all_read()
                return
            name, *frames = [frame.buffer for frame in received]
            if self.authenticator:  # those on the local socket are this user's
                descriptor, size = received[1].get(_DESCRIPTOR), sum(map(len, frames))
                if len(received) > self._max_frames or size > self._message_limit:
                    limits = f"{self._message_limit:,} bytes or {self._max_frames - 1:,} frames"
                    self.meter.cut(descriptor, f"it sent a message of more than {limits}")
                    continue
                if len(name) > _LONGEST_NAME:
                    self.meter.cut(descriptor, f"its ZeroMQ identity is longer than {_LONGEST_NAME} bytes")
                    continue
                self.meter.note_read(descriptor, size)
            yield name, join_pieces(frames) if self._has_pieces else frames

    def send(self, name: bytes, frames: Sequence[Any]) -> bool:
        """Never blocks. False if the peer is gone, or so far behind that its queue is full."""
        try:
            send_frames(self.socket, [name, *(split_frames(frames) if self._has_pieces else frames)])
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        return True

    def close(self) -> None:
        if self.authenticator:
            self.authenticator.close()
        self.meter.close()
        self.socket.close(_LINGER_MS)
        self._context.term()

    def _bind_tcp(self, address: Address, keys: LearnerKeys | ThrowawayKeys | None) -> Address:
        self.authenticator = Authenticator(self._context, self.socket, keys, self.meter)
        try:
            # ZeroMQ binds to numbers and interfaces only.
            host = address.host if address.host[0] in "*[" else os_socket.gethostbyname(address.host)
            self.socket.bind(f"tcp://{host}:{address.port or '*'}")
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            self.close()
            raise InputError(
                f"listen: cannot bind {address}: {error}. Choose a free port on an address of this machine."
            ) from None
        bound = Address.parse(self.socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self.meter.port = bound.port
        self.authenticator.start()  # no handshake ends before this, so the meter misses no connection
        return bound

    def _bind_local(self, address: Address) -> Address:
        self.socket.set(zmq.IPC_FILTER_UID, os.geteuid())  # by what the kernel says of the peer
        self.socket.bind(str(address))
        return address
