"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_OWN = Path("/proc/self")


def cpu_limit(process: Path = _OWN) -> float:
    """In cores."""
    limits = [math.inf]
    for group in _groups("cpu", process):
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(
            group / "cpu.cfs_period_us"
        )
        if quota := re.match(r"(\d+)\s(\d+)", words):  # "max" and -1 stand for no limit
            limits.append(int(quota[1]) / int(quota[2]))
    return min(limits)


def memory_limit(process: Path = _OWN) -> float:
    """In bytes. Version 1's statistics also cover the groups above a container, which it cannot see."""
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
    for root, place, kind, options in mounts:
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            top = _unescaped(root)  # in a container, often the container's own group
            for group in (own[kind], *own[kind].parents):
                if group.is_relative_to(top):
                    yield _unescaped(place) / group.relative_to(top)


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _read(path: Path) -> str:
    """A group has only the files of its version and its controllers."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
