"""Finds a learner, however often it moves or restarts, and says why one refuses this actor for good."""

import logging
import random
import socket
import time
from contextlib import ExitStack, closing

from distrl.core import heartbeat
from distrl.core.errors import InputError, RunError
from distrl.transport.address import Address
from distrl.transport.client import Client, HandshakeFailed, LearnerLost, NotALearner
from distrl.transport.keys import ACTOR_SECRET, ADMITTED, LEARNER_PUBLIC, ActorKeys, key_line, public_key
from distrl.transport.messages import Welcome
from distrl.transport.sockets import SILENCE_SECONDS

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
_REMINDER_SECONDS = 30.0
_MAX_FAILED_HANDSHAKES = 3
# ZMTP 3 (RFC 23): a signature, the version, and then the name of the security mechanism.
_GREETING, _MECHANISM = b"\xff" + bytes(8) + b"\x7f\x03", slice(12, 32)


class Dialer:
    """One wait for a learner: at most `timeout` seconds long, if that is set."""

    def __init__(self, address: Address, keys: ActorKeys | None, timeout: float | None) -> None:
        self._address, self._keys, self._timeout = address, keys, timeout
        self._started = self._reminded = time.monotonic()
        self._failed_handshakes = 0
        self._last_problem = "nothing answers there"

    def join(self, name: str) -> tuple[Client, Welcome]:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            for address in self._resolve():
                if joined := self._try(address, name):
                    return joined
            self._check_timeout()
            # Actors that lost their learner together must not all return together.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.0))
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)

    def _resolve(self) -> list[Address]:
        if self._address.is_local:
            return [self._address]
        try:
            found = socket.getaddrinfo(self._address.host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            self._last_problem = "that name is not known"
            return []
        hosts = dict.fromkeys(str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0]))
        return [self._address._replace(host=f"[{host}]" if ":" in host else host) for host in hosts]

    def _try(self, address: Address, name: str) -> tuple[Client, Welcome] | None:
        started = time.monotonic()
        with ExitStack() as on_failure:
            client = on_failure.enter_context(closing(Client(address, self._keys, name)))
            try:
                while (welcome := client.welcome()) is None:
                    self._check_timeout()
            except HandshakeFailed as failure:
                self._last_problem = "what answers there is not a learner, or is frozen"
                is_private = address.is_local or (self._keys and not self._keys.directory)
                if time.monotonic() - started < SILENCE_SECONDS and not is_private:
                    self._require_matching_keys(address, failure)
                return None
            except NotALearner as reason:
                self._last_problem = str(reason)
                return None
            except LearnerLost:
                self._failed_handshakes, self._last_problem = 0, "nothing answers there"
                return None
            on_failure.pop_all()
            return client, welcome

    def _require_matching_keys(self, address: Address, failure: HandshakeFailed) -> None:
        """A proxy with no learner behind it fails handshakes too, and that is worth waiting out."""
        keys, learner = self._keys, f"The learner at {self._address}"
        if keys and keys.directory and failure.is_denial:
            raise InputError(
                f"{learner} does not admit the key in {keys.directory / ACTOR_SECRET}. Add this line to its "
                f"{ADMITTED}: {key_line('public', public_key(keys.secret))}"
            )
        mechanism = _mechanism_at(address, b"CURVE" if keys else b"NULL")
        if mechanism == b"CURVE" and not keys:
            raise InputError(f"{learner} asks for keys. Give --keys DIR, with those from `distrl keygen`.")
        if mechanism == b"NULL" and keys:
            raise InputError(f"{learner} has no keys. Start it with keys=DIR, or leave out --keys.")
        self._failed_handshakes = self._failed_handshakes + 1 if mechanism == b"CURVE" else 0
        if keys and keys.directory and self._failed_handshakes >= _MAX_FAILED_HANDSHAKES:
            raise InputError(
                f"{learner} does not have the key that {keys.directory / LEARNER_PUBLIC} names. Copy that "
                "file from the learner's keys, or check the address."
            )

    def _check_timeout(self) -> None:
        heartbeat.beat()
        now = time.monotonic()
        if self._timeout is not None and now - self._started > self._timeout:
            raise RunError(
                f"No learner at {self._address} for {self._timeout:g} s: {self._last_problem}. Its run may "
                "be over. If not, check the address, or raise --patience."
            )
        if now - self._reminded > _REMINDER_SECONDS:
            self._reminded = now
            log.info("Still waiting for a learner at %s: %s.", self._address, self._last_problem)


def _mechanism_at(address: Address, ours: bytes) -> bytes | None:
    """As the greeting of the ZeroMQ socket there names it, which ZeroMQ itself does not pass on."""
    try:
        with socket.create_connection((address.host.strip("[]"), address.port), timeout=3) as connection:
            connection.sendall(_GREETING)
            with connection.makefile("rb") as stream:
                greeting = stream.read(64)
            # ZeroMQ may hang up on a mismatch before it has named ours, but the learner should log it.
            connection.sendall(b"\0" + ours.ljust(52, b"\0"))
    except OSError:
        return None
    return greeting[_MECHANISM].rstrip(b"\0") if len(greeting) == 64 and greeting[0] == _GREETING[0] else None
