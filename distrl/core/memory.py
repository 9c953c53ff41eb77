"""How much memory this process may use, and memory that it can share."""

import contextlib
import ctypes
import os
from pathlib import Path

# Control groups, versions 2 and 1. In a container these are its own limits.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2  # from Linux's headers


def usable_memory() -> int | None:
    """In bytes; None where the system does not say."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):  # "max" stands for no limit
            limits.append(int(Path(path).read_text()))
    return min(limits, default=None)


def memory_file() -> int:
    """On Linux: the descriptor of a file without a name. Some builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(
        b"distrl", _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    )
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"no shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor
