"""Warnings that a peer can set off at any rate, logged at a bounded one."""

import logging
import math
import time

from distrl.core.printable import printable

_QUIET_SECONDS = 10.0


class SparingWarnings:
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
