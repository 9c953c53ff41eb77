"""The heartbeat of this process's main loop, which the health probes and the watchdog check."""

import time

_beat_at: float | None = None


def beat() -> float:
    """Record that the loop is alive. Returns `time.perf_counter()`, so a timed loop reads the clock once."""
    global _beat_at
    _beat_at = now = time.perf_counter()
    return now


def pause() -> None:
    """Pause the check until the next beat."""
    global _beat_at
    _beat_at = None


def silent_seconds() -> float:
    beat_at = _beat_at
    return 0.0 if beat_at is None else time.perf_counter() - beat_at
