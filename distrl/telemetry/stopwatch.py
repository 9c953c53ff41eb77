"""Measures how much of a loop's time each phase takes."""

import time

from distrl.core import heartbeat


class Stopwatch:
    def __init__(self, *phases: str) -> None:
        self.seconds = dict.fromkeys(phases, 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Adds the time since the last lap to `phase`."""
        now = heartbeat.beat()
        self.seconds[phase] += now - self._last
        self._last = now
