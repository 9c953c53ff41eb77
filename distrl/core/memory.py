"""How much memory this process may use."""

import contextlib
import os
from pathlib import Path

# Control groups, versions 2 and 1. In a container these are its own limits.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_memory() -> int | None:
    """In bytes; None where the system does not say."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)
