"""Signals: a request to the learner to stop at the next safe point, and an actor's unwinding and freezes."""

import _thread
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any


class Terminated(BaseException):
    """Not a SystemExit, which from an environment's code is a failure to report."""

    exit_status = 128 + signal.SIGTERM


def raise_on_sigterm() -> None:
    def unwind(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, unwind)
    _resend_swallowed_signals()


def _resend_swallowed_signals() -> None:
    """A handler can run inside a destructor, where Python only prints what it raises, and goes on."""
    numbers: dict[type, int] = {Terminated: signal.SIGTERM, KeyboardInterrupt: signal.SIGINT}
    print_unraisable, print_uncaught = sys.unraisablehook, sys.excepthook

    def on_unraisable(lost: Any) -> None:
        if lost.exc_type in numbers:  # the low-level call adds no frame, which `resend` relies on
            _thread.start_new_thread(resend, (numbers[lost.exc_type], sys._getframe()))
        else:
            print_unraisable(lost)

    def resend(number: int, hook: FrameType) -> None:
        while hook in sys._current_frames().values():  # a signal handled in the hook would be lost as well
            time.sleep(0.001)
        if sys.platform == "win32":  # where os.kill would end the process, and run no handler
            _thread.interrupt_main(signal.Signals(number))
        else:
            os.kill(os.getpid(), number)

    def on_uncaught(kind: type[BaseException], *details: Any) -> None:
        if kind not in numbers:  # pyzmq's destructors print through this hook too
            print_uncaught(kind, *details)

    sys.unraisablehook, sys.excepthook = on_unraisable, on_uncaught


def stop_signals() -> list[int]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        numbers.append(signal.SIGBREAK)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup sets it
        numbers.append(signal.SIGHUP)
    return numbers


class Freezes:
    """Notices that the process was stopped and has been continued, as by Ctrl-Z and `fg`."""

    def __init__(self) -> None:
        self._has_ended = False
        if sys.platform != "win32":
            signal.signal(signal.SIGCONT, self._note)
            signal.siginterrupt(signal.SIGCONT, False)  # an environment's native code may not retry its calls

    def take(self) -> bool:
        """Whether one has ended since the last call."""
        has_ended, self._has_ended = self._has_ended, False
        return has_ended

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._has_ended = True


class StopRequest:
    """A second Ctrl-C does not wait. Outside the main thread Python delivers no signals, and this is idle."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
