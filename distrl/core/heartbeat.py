"""Whether this process's main loop still turns: it beats, and probes and the watchdog listen."""

import time

_beat_at: float | None = None


def beat() -> float:
    """Returns `time.perf_counter()`, so that a timed loop reads the clock once."""
    global _beat_at
    _beat_at = now = time.perf_counter()
    return now


def rest() -> None:
    """Until the next beat, silence is no sign of trouble."""
    global _beat_at
    _beat_at = None


def silent_seconds() -> float:
    beat_at = _beat_at
    return 0.0 if beat_at is None else time.perf_counter() - beat_at
