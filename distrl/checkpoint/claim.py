"""Whether a learner is running in a run's directory."""

import os
import sys
from pathlib import Path

URL_FILE, LOCK_FILE = ".metrics_url", ".lock"


def is_claimed(directory: Path) -> bool:
    """Whether a learner has locked the directory. Unlike taking the lock, this writes nothing."""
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
