"""How many cores this process may keep busy: in a container, its CPU limit and not the node's count."""

import os
import sys

from distrl.core.cgroups import cpu_limit

_LEARNERS_CORES = 2


def usable_cores() -> int:
    if sys.platform == "linux":
        # Rounded down: threads that wait for each other all stop when one is throttled.
        return max(int(min(len(os.sched_getaffinity(0)), cpu_limit())), 1)
    return os.cpu_count() or 1


def cores_for_each_actor(actors: int, beside_learner: bool) -> int:
    """Of the actors on this host. A learner keeps a core for its updates, and one for receiving."""
    return max((usable_cores() - _LEARNERS_CORES * beside_learner) // actors, 1)
