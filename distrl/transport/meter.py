"""Cuts off a TCP connection that sends more than the learner reads.

ZeroMQ limits the size of a frame, but keeps any number of them until their message is complete, and tells
nobody meanwhile. So the meter holds a second handle on each connection, and asks the kernel how much came.
"""

import contextlib
import errno
import logging
import socket
import struct
import threading
import time
from dataclasses import dataclass

from distrl.core.machine import resident_bytes
from distrl.core.printing import ThrottledWarnings
from distrl.transport.sockets import SILENCE_SECONDS, bytes_received, open_handle

log = logging.getLogger(__name__)

PENDING_BYTES = 4096  # a handshake and a hello
MAX_PENDING = 4096  # after a restart, all actors connect at once
# ZeroMQ's heartbeats are never read by us. With keys they take 82 bytes a second, and the limit is a day's.
_HEARTBEAT_BYTES_A_SECOND, _MAX_HEARTBEAT_BYTES = 128, 8 << 20
# A review asks about every connection, so it is frequent only while memory grows.
_REVIEW_SECONDS, _REVIEW_GROWTH_BYTES = 1.0, 4 << 20
_DIAGNOSIS_SECONDS = 0.25


@dataclass(slots=True)
class _Connection:
    handle: socket.socket
    host: str
    read_at: float
    read_bytes: int = 0


class Meter:
    """Keys connections by ZeroMQ's descriptors. One is pending until its first message is read."""

    def __init__(self, frame_limit: int, unread_limit: int) -> None:
        self.refusals = ThrottledWarnings(log)
        self.port = 0  # the learner's, once it is bound
        self._frame_limit, self._unread_limit = frame_limit, unread_limit
        self._lock = threading.Lock()  # between the authenticator's thread and the one that reads
        self._pending: dict[int, _Connection] = {}  # the oldest first
        self._joined: dict[int, _Connection] = {}
        self._just_read: set[int] = set()
        self._ended: list[tuple[float, _Connection]] = []
        self._reviewed_at, self._reviewed_resident = 0.0, 0

    @property
    def is_idle(self) -> bool:
        return not (self._pending or self._joined or self._ended)

    def note_accepted(self, descriptor: int) -> None:
        self.note_ended(descriptor, is_explained=True)
        try:
            handle = open_handle(descriptor)
        except OSError as error:
            if error.errno == errno.EMFILE:
                self._refuse_unmetered(descriptor)
            return
        if (host := self._host_of(handle)) is None:
            handle.close()
            return
        with self._lock:
            self._pending[descriptor] = _Connection(handle, host, time.monotonic())
            if len(self._pending) > MAX_PENDING:
                self._cut(next(iter(self._pending)), f"{MAX_PENDING:,} newer ones are waiting to join")

    def note_ended(self, descriptor: int, is_explained: bool) -> None:
        with self._lock:
            connection = self._remove(descriptor)
        if connection and is_explained:
            connection.handle.close()
        elif connection:
            connection.handle.setblocking(False)
            self._ended.append((time.monotonic() + _DIAGNOSIS_SECONDS, connection))

    def note_read(self, descriptor: int, size: int) -> None:
        with self._lock:
            if descriptor in self._pending:
                self._joined[descriptor] = self._pending.pop(descriptor)
            if connection := self._joined.get(descriptor):
                connection.read_bytes += size
                self._just_read.add(descriptor)

    def note_all_read(self) -> None:
        """No whole message is left. So the framing of those that were read counts as read too."""
        with self._lock:
            while self._just_read:
                if connection := self._joined.get(self._just_read.pop()):
                    connection.read_at = time.monotonic()
                    connection.read_bytes = bytes_received(connection.handle)

    def cut(self, descriptor: int, reason: str) -> None:
        with self._lock:
            self._cut(descriptor, reason)

    def review(self) -> None:
        """Cuts off the connections that are over their limit. Call it often."""
        self._ended = [(until, one) for until, one in self._ended if not self._diagnose_end(one, until)]
        now, resident = time.monotonic(), resident_bytes() or 0
        if now - self._reviewed_at < _REVIEW_SECONDS and (
            resident - self._reviewed_resident < _REVIEW_GROWTH_BYTES
        ):
            return
        self._reviewed_at, self._reviewed_resident = now, resident
        with self._lock:
            for connections, limit, when in (
                (self._pending, PENDING_BYTES, "before it had joined"),
                (self._joined, self._unread_limit, "at once"),
            ):
                for descriptor, one in list(connections.items()):
                    heartbeats = min((now - one.read_at) * _HEARTBEAT_BYTES_A_SECOND, _MAX_HEARTBEAT_BYTES)
                    if bytes_received(one.handle) - one.read_bytes > limit + heartbeats:
                        self._cut(descriptor, f"it sent more than {limit:,} bytes {when}")

    def close(self) -> None:
        for connection in (*self._pending.values(), *self._joined.values(), *(c for _, c in self._ended)):
            connection.handle.close()

    def _remove(self, descriptor: int) -> _Connection | None:
        return self._pending.pop(descriptor, None) or self._joined.pop(descriptor, None)

    def _cut(self, descriptor: int, reason: str) -> None:
        if connection := self._remove(descriptor):
            self.refusals.warn(f"A peer at {connection.host} was cut off: {reason}.")
            with connection.handle, contextlib.suppress(OSError):
                _hang_up(connection.handle)

    def _host_of(self, handle: socket.socket) -> str | None:
        """None unless it is a live connection to the learner's port."""
        with contextlib.suppress(OSError):
            if handle.family in (socket.AF_INET, socket.AF_INET6) and handle.getsockname()[1] == self.port:
                return str(handle.getpeername()[0])
        return None

    def _refuse_unmetered(self, descriptor: int) -> None:
        """Or a peer could escape the meter by using up the learner's open files."""
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=descriptor)
            try:
                if host := self._host_of(borrowed):
                    self.refusals.warn(f"A peer at {host} was cut off: the learner has too many open files.")
                    _hang_up(borrowed)
            finally:
                borrowed.detach()

    def _diagnose_end(self, connection: _Connection, until: float) -> bool:
        """ZeroMQ reports an oversized frame like any other end, but only then leaves bytes unread."""
        try:
            if connection.handle.recv(1, socket.MSG_PEEK):
                self.refusals.warn(
                    f"A peer at {connection.host} was cut off: it sent a frame that is malformed, is larger "
                    f"than {self._frame_limit:,} bytes, or took over {SILENCE_SECONDS} s to arrive."
                )
        except BlockingIOError:
            if time.monotonic() < until:
                return False
        except OSError:
            pass
        connection.handle.close()
        return True


def _hang_up(handle: socket.socket) -> None:
    """With a reset once ZeroMQ has let go too, or a peer that is sending would wait for a minute."""
    handle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handle.shutdown(socket.SHUT_RDWR)
