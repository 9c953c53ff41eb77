"""Where distrl keeps a user's files that belong to no run."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("DISTRL_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distrl").absolute()
