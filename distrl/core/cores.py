"""How many cores this process may keep busy: in a container, its CPU limit and not the node's count."""

import contextlib
import math
import os
import sys
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LEARNERS_CORES = 2


def usable_cores() -> int:
    if sys.platform == "linux":
        # Rounded down: threads that wait for each other all stop when one is throttled.
        return max(int(min(len(os.sched_getaffinity(0)), cpu_limit())), 1)
    return os.cpu_count() or 1


def cores_for_each_actor(actors: int, beside_learner: bool) -> int:
    """Of the actors on this host. A learner keeps a core for its updates, and one for receiving."""
    return max((usable_cores() - _LEARNERS_CORES * beside_learner) // actors, 1)


def cpu_limit(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    """The tightest quota, in cores, of this process's control group and those above it."""
    limit = math.inf
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                # A container may see its own group as the root, under a name from the host.
                for above in (Path(group), *Path(group).parents):
                    limit = min(limit, _quota(cgroups.joinpath(controllers, *above.parts[1:])))
    return limit


def _quota(group: Path) -> float:
    for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):  # cgroup versions 2 and 1
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
