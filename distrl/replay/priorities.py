"""Draws places in proportion to their priorities."""

import itertools

import torch
from torch import Tensor

from distrl.core.specs import ArraySpec
from distrl.replay.buffer import lazy_zeros

# Each level costs a GPU several kernel launches, and each further child costs a CPU arithmetic.
_BITS = 4
_CHILDREN = 1 << _BITS
_MOST_ROOTS = 4096


class SumTree:
    """A row of roots, under which each node holds the sum of 16. Sums are made anew, so they never drift."""

    def __init__(self, places: int, device: torch.device) -> None:
        roots, depth = places, 0
        while roots > _MOST_ROOTS:
            roots, depth = -(-roots // _CHILDREN), depth + 1
        self._levels = [  # from the roots down to the leaves
            lazy_zeros(roots * _CHILDREN**level, ArraySpec((), "float64"), device)
            for level in range(depth + 1)
        ]

    def get(self, places: Tensor) -> Tensor:
        return self._levels[-1].take(places)

    def set(self, places: Tensor, priorities: Tensor) -> None:
        """A place that is given twice takes the higher of its priorities, in whatever order threads run."""
        self._levels[-1].scatter_reduce_(0, places, priorities, "amax", include_self=False)
        for below, above in itertools.pairwise(reversed(self._levels)):
            places = places >> _BITS
            above.scatter_(0, places, below.view(-1, _CHILDREN).index_select(0, places).sum(1))

    def draw(self, uniform: Tensor) -> Tensor:
        """A place for each number [count] from 0 to 1. Rounding may, rarely, give one of priority zero."""
        roots, *levels = self._levels
        ends = roots.cumsum(0)
        mass = uniform * ends[-1]
        nodes = torch.searchsorted(ends, mass, right=True).clamp(max=len(roots) - 1)
        mass = (mass - (ends - roots).take(nodes))[:, None]
        for level in levels:
            children = level.view(-1, _CHILDREN).index_select(0, nodes)
            ends = children.cumsum(1)
            child = torch.searchsorted(ends, mass, right=True).clamp(max=_CHILDREN - 1)
            mass = mass - ends.gather(1, child) + children.gather(1, child)
            nodes = nodes * _CHILDREN + child[:, 0]
        return nodes
