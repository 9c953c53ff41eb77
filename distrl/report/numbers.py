"""Durations as people read them, and the round numbers that mark an axis."""

import math
from typing import NamedTuple

_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
_TIME_UNITS = ((86400.0, "days"), (3600.0, "hours"), (60.0, "minutes"), (1.0, "seconds"))


class Axis(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]


def axis(low: float, high: float, most_ticks: int) -> Axis:
    """Ticks are 1, 2 or 5 times a power of ten apart."""
    if high - low <= max(1e-5 * abs(high), 1e-100):
        room = abs(high) / 10 if abs(high) > 1e-100 else 1.0
        low, high = low - room, high + room
    power = 10.0 ** math.floor(math.log10((high - low) / most_ticks))
    step = next(power * one for one in (1, 2, 5, 10, 20) if (high - low) / (power * one) < most_ticks)
    values = [one * step for one in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
    return Axis(low, high, {value: _tick(value, step, max(abs(low), abs(high))) for value in values})


def time_unit(seconds: float) -> tuple[float, str]:
    return next((unit for unit in _TIME_UNITS if seconds >= 3 * unit[0]), _TIME_UNITS[-1])


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60:02} min"


def _tick(value: float, step: float, largest: float) -> str:
    if value == 0:
        return "0"
    if not 1e-4 <= largest < 1e15:
        digits = max(math.floor(math.log10(abs(value)) + 1e-9) - math.floor(math.log10(step) + 1e-9), 0)
        return f"{value:.{digits}e}".replace("e-0", "e-").replace("e+", "e")
    if largest >= 1e4:
        size, suffix = next(one for one in _SUFFIXES if max(abs(value), 1e3) >= one[0])
        return f"{value / size:.7g}{suffix}"
    return f"{value:.{max(0, -math.floor(math.log10(step) + 1e-9))}f}"
