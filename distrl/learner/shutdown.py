"""Saves the runs that train in the background when their program ends, or gets a signal that would end it."""

import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from distrl.core.interrupts import stop_signals

log = logging.getLogger(__name__)

Action = Callable[[], None]


class Shutdown:
    def __init__(self) -> None:
        self._runs: dict[Action, Action] = {}
        self._signal: int | None = None
        atexit.register(self._end_all)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._runs.clear)

    def add(self, ask_to_end: Action, wait_for_end: Action) -> None:
        """A signal for which the program has a handler of its own is left to that."""
        self._runs[ask_to_end] = wait_for_end
        _replace_handlers(signal.SIG_DFL, self._on_signal)

    def remove(self, ask_to_end: Action) -> None:
        """Call it once the run is saved. After a signal, the last call ends the program."""
        del self._runs[ask_to_end]
        if self._signal and not self._runs:
            signal.raise_signal(self._signal)

    def restore_signals(self) -> None:
        if not self._runs:
            _replace_handlers(self._on_signal, signal.SIG_DFL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """It waits for nothing, since the code that it has interrupted may hold a lock."""
        signal.signal(number, signal.SIG_DFL)
        self._signal = number
        for ask_to_end in list(self._runs):
            threading.Thread(target=ask_to_end, daemon=True).start()
        if not self._runs:
            signal.raise_signal(number)

    def _end_all(self) -> None:
        for ask_to_end in (runs := dict(self._runs)):
            log.warning("The program has ended, so its run stops and is saved. To finish it, call wait().")
            ask_to_end()
        for wait_for_end in runs.values():
            wait_for_end()


def _replace_handlers(old: object, new: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    if threading.current_thread() is threading.main_thread():  # no other thread can
        for number in stop_signals():
            if signal.getsignal(number) == old:
                signal.signal(number, new)


SHUTDOWN = Shutdown()
