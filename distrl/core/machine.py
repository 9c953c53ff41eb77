"""What this machine offers a process: its cores, processor, memory and cache directory.

In a container the limits are the container's, not the node's.
"""

import contextlib
import ctypes
import glob
import math
import mmap
import os
import sys
from pathlib import Path

from distrl.core.cgroups import cpu_limit, memory_limit

_LEARNERS_CORES = 2


def usable_cores() -> int:
    if sys.platform == "linux":
        # Rounded down: threads that wait for each other all stop when one is throttled.
        return max(int(min(len(os.sched_getaffinity(0)), cpu_limit())), 1)
    return os.cpu_count() or 1


def cores_for_each_actor(actors: int, beside_learner: bool) -> int:
    """Of the actors on this host. A learner keeps a core for its updates, and one for receiving."""
    return max((usable_cores() - _LEARNERS_CORES * beside_learner) // actors, 1)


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


def resident_bytes() -> int | None:
    """None where the system does not say, which is everywhere but on Linux."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as figures:
            return int(figures.read(200).split()[1]) * mmap.PAGESIZE
    except OSError:
        return None


def cpuinfo_line(*names: str) -> str:
    """The first line that starts with one of `names`. Empty if there is none, as on other systems."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(names)), "")
    except OSError:
        return ""


def is_amd() -> bool:
    return cpuinfo_line("vendor_id").endswith("AMD\n")


def has_nvidia_card() -> bool:
    """Whether one is there and not hidden, which does not mean that torch can use it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(glob.glob("/dev/nvidia[0-9]*"))


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Left alone, glibc returns activations and received frames to the kernel, and faults them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 1)  # or each later thread would keep its own


def cache_directory() -> Path:
    if chosen := os.environ.get("DISTRL_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distrl").absolute()
