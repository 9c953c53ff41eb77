"""Decides which peers may connect to a learner's TCP socket.

It has a thread of its own, which also runs the meter, so that neither waits for a long update.
"""

import logging
import threading
import time
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from distrl.core.errors import InputError
from distrl.core.printing import ThrottledWarnings
from distrl.transport.keys import LearnerKeys, ThrowawayKeys, key_line
from distrl.transport.meter import Meter
from distrl.transport.sockets import HANDSHAKE_FAILURES, Socket

log = logging.getLogger(__name__)

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # ZeroMQ asks here about each connection (RFC 27)
_REREAD_SECONDS = 0.5
_METER_MS = 20


class Authenticator:
    def __init__(
        self,
        context: "zmq.Context[Any]",
        socket: Socket,
        keys: LearnerKeys | ThrowawayKeys | None,
        meter: Meter,
    ) -> None:
        self.refusals = ThrottledWarnings(log)
        self._keys, self._meter = keys, meter
        self._admitted = keys.admitted() if keys else frozenset()
        self._listed_at = time.monotonic()
        self._bad_lists = ThrottledWarnings(log)
        self._has_handshake_failed = False
        socket.zap_domain = b"distrl"  # asks without keys too, so that the meter starts before any message
        if keys:
            socket.curve_secretkey, socket.curve_server = keys.secret, True
        self._requests = context.socket(zmq.REP)
        self._requests.bind(_ZAP_ENDPOINT)
        self._events = socket.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED | HANDSHAKE_FAILURES
        )
        self._socket = socket
        self._thread = threading.Thread(target=self._serve, name="authenticator", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._socket.disable_monitor()
        if self._thread.is_alive():
            self._thread.join()
        self._events.close(0)
        self._requests.close(0)

    def _serve(self) -> None:
        poller = zmq.Poller()
        for watched in (self._events, self._requests):
            poller.register(watched, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(None if self._meter.is_idle else _METER_MS))
            while ready and self._events.poll(0):
                event = recv_monitor_message(self._events)
                if event["event"] == zmq.EVENT_MONITOR_STOPPED:
                    return
                self._handle_event(event["event"], event["value"])
                self._meter.review()
            if self._requests in ready:
                version, request, _, host, _, _, *credentials = self._requests.recv_multipart()
                status = b"200" if self._admits(host.decode(errors="replace"), credentials) else b"400"
                self._requests.send_multipart([version, request, status, b"", b"", b""])
            self._meter.review()

    def _admits(self, host: str, credentials: list[bytes]) -> bool:
        if self._keys is None:
            return True
        (key,) = credentials
        if key not in self._admitted or time.monotonic() - self._listed_at > _REREAD_SECONDS:
            self._listed_at = time.monotonic()
            try:
                self._admitted = self._keys.admitted()
            except InputError as error:
                self._bad_lists.warn(f"{error} The last list that could be read stays in use.")
        if key not in self._admitted:
            self.refusals.warn(
                f"A peer at {host} was refused: {self._keys.list_name} does not list its key, "
                f"{key_line('public', key)}"
            )
        return key in self._admitted

    def _handle_event(self, event: int, value: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._meter.note_accepted(value)
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            cause = "has no keys, or another learner's" if self._keys else "has keys, and this learner none"
            self.refusals.warn(f"A peer was refused in the handshake: it {cause}.")
        elif event == zmq.EVENT_DISCONNECTED:
            self._meter.note_ended(value, is_explained=self._has_handshake_failed)
        self._has_handshake_failed = bool(event & HANDSHAKE_FAILURES)
