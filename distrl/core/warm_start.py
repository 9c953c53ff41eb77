"""Copies another run's networks into the state of a new run, for `init_from`."""

import re

from distrl.core.specs import Arrays

SEEN_REWARDS = "paid"  # the prefix of saved state that is only valid while the rewards stay the same
_NETWORKS = re.compile(r"(^|/)(weights|constants|target)/")  # as a `FlatOptimizer` and its target store them


class ShapeMismatch(Exception):
    """Says how the old run's arrays differ from those that the new run needs."""


def with_networks_of(old: Arrays, fresh: Arrays) -> Arrays:
    """Return the state `fresh` with the network weights of `old`, but not its optimiser's moments."""
    had, needed = ({name: one[name] for name in filter(_NETWORKS.search, one)} for one in (old, fresh))
    require_same_shapes(had, needed)
    return fresh | had


def require_same_shapes(old: Arrays, new: Arrays) -> None:
    for name in new | old:
        there, here = (list(one[name].shape) if name in one else "absent" for one in (old, new))
        if there != here:
            raise ShapeMismatch(f"{name} is {there} there and {here} here")
