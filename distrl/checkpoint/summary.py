"""summary.json, which says how a run ended."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrl.checkpoint.atomic import write_atomically

SUMMARY_FILE, SUMMARY_FORMAT = "summary.json", 1
CODE_FILE = "code.sha256"  # lets a report tell runs with the same config apart
_MAX_SUMMARY_BYTES = 1 << 20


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
