"""A full disk: leaving room for checkpoints, and waiting for room at the end of a run."""

import errno
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5
_HURRIED_SECONDS = 5.0  # whoever sent a SIGTERM may follow it with SIGKILL after 10


def require_room(directory: Path, size: int) -> None:
    disk = shutil.disk_usage(directory)
    if disk.total and disk.free < size:  # some network disks give no figures
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class WaitForRoom:
    """What a run has not written by its end is lost, so its last writes share one wait."""

    def __init__(self, seconds: float, is_signalled: Callable[[], bool]) -> None:
        self._seconds, self._is_signalled = seconds, is_signalled
        self._began: float | None = None

    def until_written(self, write: Callable[[], None]) -> None:
        while True:
            try:
                return write()
            except OSError as error:
                if not self.should_retry(error):
                    raise

    def should_retry(self, error: OSError) -> bool:
        """Pauses first, if so."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return False
        seconds = min(self._seconds, _HURRIED_SECONDS) if self._is_signalled() else self._seconds
        if self._began is None:
            self._began = time.monotonic()
            log.warning(
                "The disk has no room for %s. Free some; the run waits %g s.", error.filename, seconds
            )
        if time.monotonic() - self._began >= seconds:
            return False
        time.sleep(_PAUSE_SECONDS)
        return True
