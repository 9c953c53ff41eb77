"""The cores, processor, memory and cache directory that this process can use.

In a container, the limits come from its Linux control groups, of version 1 or 2.
"""

import contextlib
import ctypes
import glob
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_LEARNERS_CORES = 2
_OWN_PROCESS = Path("/proc/self")
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2  # from Linux's headers
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's


def usable_cores() -> int:
    if sys.platform == "linux":
        # Rounded down: threads that wait for each other all stop when one is throttled.
        return max(int(min(len(os.sched_getaffinity(0)), cpu_limit())), 1)
    return os.cpu_count() or 1


def cores_for_each_actor(actors: int, beside_learner: bool) -> int:
    """Divide this host's cores among its actors. A learner keeps one for updates and one for receiving."""
    return max((usable_cores() - _LEARNERS_CORES * beside_learner) // actors, 1)


def usable_memory() -> int | None:
    """In bytes; None where the system does not say."""
    limit = memory_limit()
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limit = min(limit, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return int(limit) if limit < math.inf else None


def memory_file() -> int:
    """On Linux, open an anonymous file in memory. Some builds of Python lack `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"distrl", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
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
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(names)), "")
    return ""


def is_amd() -> bool:
    return cpuinfo_line("vendor_id").endswith("AMD\n")


def has_nvidia_card() -> bool:
    """Whether a GPU is present and not hidden. Torch may still be unable to use it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and bool(glob.glob("/dev/nvidia[0-9]*"))


def keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the kernel, only to fault them in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_ARENA_MAX, 1)  # or each later thread would keep its own


def cache_directory() -> Path:
    if chosen := os.environ.get("DISTRL_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distrl").absolute()


def cpu_limit(process: Path = _OWN_PROCESS) -> float:
    """The control groups' limit, in cores."""
    limits = [math.inf]
    for group in _groups("cpu", process):
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        words = _read(group / "cpu.max") or version_1
        if quota := re.match(r"(\d+)\s(\d+)", words):  # "max" and -1 stand for no limit
            limits.append(int(quota[1]) / int(quota[2]))
    return min(limits)


def memory_limit(process: Path = _OWN_PROCESS) -> float:
    """The control groups' limit, in bytes. Version 1's statistics also cover groups outside a container."""
    limits: list[str] = []
    for group in _groups("memory", process):
        limits += re.findall(r"\d+", _read(group / "memory.max") + _read(group / "memory.limit_in_bytes"))
        limits += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
    return min(map(int, limits), default=math.inf)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The directories of the process's own group and of those above it, wherever they are mounted."""
    own = {}
    for names, group in re.findall(r"^\d+:([^:]*):(.*)$", _read(process / "cgroup"), re.MULTILINE):
        if not names or controller in names.split(","):
            own["cgroup" if names else "cgroup2"] = Path(group)
    mounts = re.findall(
        r"^\d+ \d+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", _read(process / "mountinfo"), re.MULTILINE
    )
    for root, mount_point, kind, options in mounts:
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            top = _unescaped(root)  # in a container, often the container's own group
            for group in (own[kind], *own[kind].parents):
                if group.is_relative_to(top):
                    yield _unescaped(mount_point) / group.relative_to(top)


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _read(path: Path) -> str:
    """A group has only the files of its version and its controllers."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
