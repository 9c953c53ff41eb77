"""Ends an actor that hangs, with a traceback of where, so that whoever started it can start another."""

import faulthandler
import logging
import os
import threading

from distrl.core import heartbeat

log = logging.getLogger(__name__)

_STDERR = 2
_BACKSTOP_SECONDS = 5.0


class Watchdog:
    def __init__(self, stall_seconds: float) -> None:
        self._limit = stall_seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while heartbeat.silent_seconds() < self._limit:
            # Native code that hangs with the GIL stops this thread too, but not faulthandler's.
            faulthandler.dump_traceback_later(self._limit + _BACKSTOP_SECONDS, exit=True, file=_STDERR)
            if self._closed.wait(1.0):
                faulthandler.cancel_dump_traceback_later()
                return
        log.error(
            "An actor has been in one step for %g s, and ends so that it can be replaced. If the environment "
            "needs that long, raise stall_seconds. It is here:",
            self._limit,
        )
        faulthandler.dump_traceback(_STDERR)
        os._exit(1)
