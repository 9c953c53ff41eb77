"""Whether a learner holds a run's directory, as seen from outside."""

import os
import sys
from pathlib import Path

URL_FILE, LOCK_FILE = ".metrics_url", ".lock"


def is_claimed(directory: Path) -> bool:
    """Unlike taking the directory's lock, this writes nothing."""
    if sys.platform == "win32":
        return os.path.isfile(directory / URL_FILE)
    import fcntl

    if not os.path.isfile(directory / LOCK_FILE):
        return False
    try:
        with (directory / LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # no way to tell
        return os.path.isfile(directory / URL_FILE)
    return False
