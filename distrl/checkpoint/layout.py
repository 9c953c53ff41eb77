"""What can be read of a run's directory without loading a checkpoint: its summary, lock and grid."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.checkpoint.atomic import write_atomically
from distrl.core.errors import InputError

CHECKPOINTS = "checkpoints"
SUMMARY_FILE, SUMMARY_FORMAT = "summary.json", 1
CODE_FILE = "code.sha256"  # lets a report tell runs with the same config apart
_MAX_SUMMARY_BYTES = 1 << 20
URL_FILE, LOCK_FILE = ".metrics_url", ".lock"


def first_grid_run(directory: Path) -> Path | None:
    """One of the runs of a grid, if this is a grid's directory."""
    with contextlib.suppress(OSError, ValueError):
        return min(directory.glob(f"*=*/{CHECKPOINTS}")).parent
    return None


def require_no_grid(directory: Path) -> None:
    if run := first_grid_run(directory):
        raise InputError(f"{directory} holds a grid of runs. Give one of them, such as {run}.")


def write_summary(directory: Path, summary: dict[str, Any]) -> None:
    text = json.dumps({"format": SUMMARY_FORMAT, **summary}, indent=2)
    write_atomically(directory / SUMMARY_FILE, text.encode())


def read_summary(directory: Path, parse_int: Callable[[str], Any] = int) -> dict[str, Any] | None:
    """The contents of summary.json: empty if there is no such file, and None if it cannot be read."""
    if not os.path.isfile(path := directory / SUMMARY_FILE):
        return {}
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.read(_MAX_SUMMARY_BYTES), parse_int=parse_int))
    except (OSError, ValueError, TypeError, RecursionError):
        return None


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
