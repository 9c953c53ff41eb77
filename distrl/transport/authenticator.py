"""Who gets in at the learner's socket, and a count of what ZeroMQ refuses before we see it.

It has a thread of its own, so that a long update keeps no actor at the door.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from distrl.core.errors import InputError
from distrl.core.sparing import SparingWarnings
from distrl.transport.keys import LearnerKeys, key_line
from distrl.transport.sockets import HANDSHAKE_FAILURES, SILENCE_SECONDS, Socket

log = logging.getLogger(__name__)

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # ZeroMQ asks here about each connection (RFC 27)
_RELIST_SECONDS = 0.5
_AFTERMATH_SECONDS = 0.25


class Authenticator:
    def __init__(self, context: "zmq.Context[Any]", guarded: Socket, keys: LearnerKeys | None) -> None:
        self.refused_connections, self.refused_frames = SparingWarnings(log), SparingWarnings(log)
        self.port = 0  # the guarded socket's, once it is bound
        self._keys, self._frame_limit = keys, int(guarded.maxmsgsize)
        self._admitted = keys.admitted() if keys else frozenset()
        self._listed_at = time.monotonic()
        self._bad_lists = SparingWarnings(log)
        # ZeroMQ closes a connection on an oversized frame, and reports it like any other end. A second
        # handle on the connection tells them apart: only then are there bytes that it left unread.
        self._handles: dict[int, socket.socket] = {}
        self._closed: list[tuple[float, socket.socket]] = []
        self._has_handshake_failed = False
        guarded.zap_domain = b"distrl"  # asks without keys too, so that a handle is taken before any message
        if keys:
            guarded.curve_secretkey, guarded.curve_server = keys.secret, True
        self._requests = context.socket(zmq.REP)
        self._requests.bind(_ZAP_ENDPOINT)
        self._events = guarded.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED | HANDSHAKE_FAILURES
        )
        self._guarded = guarded
        self._thread = threading.Thread(target=self._keep, name="authenticator", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._guarded.disable_monitor()
        self._thread.join()
        for handle in (*self._handles.values(), *(handle for _, handle in self._closed)):
            handle.close()
        self._events.close(0)
        self._requests.close(0)

    def _keep(self) -> None:
        poller = zmq.Poller()
        for watched in (self._events, self._requests):
            poller.register(watched, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(20 if self._closed else None))
            while self._events.poll(0):
                event = recv_monitor_message(self._events)
                if event["event"] == zmq.EVENT_MONITOR_STOPPED:
                    return
                self._note(event["event"], event["value"])
            if self._requests in ready:
                version, request, _, host, _, _, *credentials = self._requests.recv_multipart()
                status = b"200" if self._admits(host.decode(errors="replace"), credentials) else b"400"
                self._requests.send_multipart([version, request, status, b"", b"", b""])
            self._closed = [(until, one) for until, one in self._closed if not self._settle(one, until)]

    def _admits(self, host: str, credentials: list[bytes]) -> bool:
        if self._keys is None:
            return True
        (key,) = credentials
        if key not in self._admitted or time.monotonic() - self._listed_at > _RELIST_SECONDS:
            self._listed_at = time.monotonic()
            try:
                self._admitted = self._keys.admitted()
            except InputError as error:
                self._bad_lists.warn(f"{error} The last list that could be read stays in use.")
        if key not in self._admitted:
            self.refused_connections.warn(
                f"A peer at {host} was refused: {self._keys.admitted_file} does not list its key, "
                f"{key_line('public', key)}"
            )
        return key in self._admitted

    def _note(self, event: int, value: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._take_handle(value)
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            cause = "has no keys, or another learner's" if self._keys else "has keys, and this learner none"
            self.refused_connections.warn(f"A peer was refused in the handshake: it {cause}.")
        elif event == zmq.EVENT_DISCONNECTED and (handle := self._handles.pop(value, None)):
            if self._has_handshake_failed:
                handle.close()
            else:
                handle.setblocking(False)
                self._closed.append((time.monotonic() + _AFTERMATH_SECONDS, handle))
        self._has_handshake_failed = bool(event & HANDSHAKE_FAILURES)

    def _take_handle(self, descriptor: int) -> None:
        """A connection that failed at once may be closed by now, and its number be another file's."""
        if earlier := self._handles.pop(descriptor, None):
            earlier.close()
        with contextlib.suppress(OSError):
            copy = socket.dup(descriptor)
            try:
                handle = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                raise
            if handle.family in (socket.AF_INET, socket.AF_INET6) and handle.getsockname()[1] == self.port:
                self._handles[descriptor] = handle
            else:
                handle.close()

    def _settle(self, handle: socket.socket, until: float) -> bool:
        try:
            if handle.recv(1, socket.MSG_PEEK):
                host = handle.getpeername()[0]
                self.refused_frames.warn(
                    f"A peer at {host} was cut off: it sent a frame that is malformed, is "
                    f"larger than {self._frame_limit:,} bytes, or took over {SILENCE_SECONDS} s to arrive."
                )
        except BlockingIOError:
            if time.monotonic() < until:
                return False
        except OSError:
            pass
        handle.close()
        return True
