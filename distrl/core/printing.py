"""Formats numbers, untrusted text and repeated warnings for display."""

import logging
import math
import time

_PLAIN_EXPONENTS = range(-3, 9)  # beyond these, a figure is shorter with a power of ten
_QUIET_SECONDS = 10.0


def significant(value: float, digits: int = 4, like: float | None = None) -> str:
    """Format with `digits` significant digits, keeping all whole digits: -3.500, 12,346, 1.235e-7.

    With `like`, use as many decimals as that number would get, as suits a spread beside its mean. Only zero
    is shown as 0.
    """
    if not value or not math.isfinite(value):
        return f"{value + 0:g}"
    own = _exponent(value, digits)
    exponent = _exponent(like, digits) if like and math.isfinite(like) else own
    if own not in _PLAIN_EXPONENTS:
        mantissa, power = f"{value:.{digits - 1}e}".split("e")
        return f"{mantissa}e{int(power)}"
    decimals = digits - 1 - max(exponent, own)
    return f"{value:,.{max(decimals, min(digits, 2) - 1 - own, 0)}f}"


def percent(share: float) -> str:
    """Format a share from 0 to 1 as 85.3%. Only none and all are shown as 0% and 100%."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def _exponent(value: float, digits: int) -> int:
    """The power of ten after rounding, which makes 9.9996 a 10."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def printable(text: str) -> str:
    """Remove control characters, so that text from a peer or a file cannot control the terminal."""
    return "".join(filter(str.isprintable, text))


class ThrottledWarnings:
    """Logs at most one warning every 10 seconds, and counts them all."""

    def __init__(self, log: logging.Logger) -> None:
        self.count = 0
        self._log = log
        self._logged_count = 0
        self._logged_at = -math.inf

    def warn(self, text: str) -> None:
        self.count += 1
        if time.monotonic() - self._logged_at > _QUIET_SECONDS:
            skipped = self.count - self._logged_count - 1
            self._logged_count, self._logged_at = self.count, time.monotonic()
            shown = printable(text[:600])
            self._log.warning("%s%s", shown, f" ({skipped:,} more since the last.)" if skipped else "")
