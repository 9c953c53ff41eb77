"""Draws places in proportion to their priorities."""

import numpy as np

from distrl.core.specs import Array


class SumTree:
    """The node `n` holds the sum of the nodes `2n` and `2n + 1`. Sums are made anew, so they never drift."""

    def __init__(self, places: int) -> None:
        self._depth = (places - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)

    def get(self, places: Array) -> Array:
        priorities: Array = self._nodes[self._first_leaf + places]
        return priorities

    def set(self, places: Array, priorities: Array) -> None:
        nodes = self._first_leaf + places
        self._nodes[nodes] = priorities
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Rounding may, rarely, give a place whose priority is zero."""
        mass, nodes = rng.random(count) * self._nodes[1], np.ones(count, np.int64)
        for _ in range(self._depth):
            left = self._nodes[2 * nodes]
            goes_right = mass >= left
            mass -= left * goes_right
            nodes = 2 * nodes + goes_right
        places: Array = nodes - self._first_leaf
        return places
