"""Handles operating-system signals: stopping a learner safely, ending an actor, and Ctrl-Z."""

import _thread
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any


class Terminated(BaseException):
    """Raised on SIGTERM. It is not a SystemExit, which counts as a failure when an environment raises it."""

    exit_status = 128 + signal.SIGTERM


def raise_on_sigterm() -> None:
    def unwind(number: int, frame: FrameType | None) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, unwind)
    _resend_swallowed_signals()


def _resend_swallowed_signals() -> None:
    """Send a signal again if its handler ran inside a destructor, where Python ignores exceptions."""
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


class SuspendDetector:
    """Notices that the process was suspended and then continued, as by Ctrl-Z and `fg`."""

    def __init__(self) -> None:
        self._was_continued = False
        if sys.platform != "win32":
            signal.signal(signal.SIGCONT, self._on_signal)
            signal.siginterrupt(signal.SIGCONT, False)  # an environment's native code may not retry its calls

    def take(self) -> bool:
        """Whether the process has been continued since the last call."""
        was_continued, self._was_continued = self._was_continued, False
        return was_continued

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._was_continued = True


class StopRequest:
    """Records a stop signal, so that the learner can save before it exits. A second Ctrl-C stops at once.

    Outside the main thread this does nothing, since Python delivers no signals there.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._on_signal) for number in stop_signals()}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
