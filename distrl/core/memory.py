"""How much memory this process may use, and memory that it can share."""

import contextlib
import ctypes
import math
import os

from distrl.core.cgroups import memory_limit

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2  # from Linux's headers


def usable_memory() -> int | None:
    """In bytes; None where the system does not say."""
    limit = memory_limit()
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limit = min(limit, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return int(limit) if limit < math.inf else None


def memory_file() -> int:
    """On Linux: the descriptor of a file without a name. Some builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(
        b"distrl", _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    )
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"no shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor
