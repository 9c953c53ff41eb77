"""The arrays that hold one tree for each game. Values and rewards are the first player's."""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array

NODE = np.dtype(
    [
        ("value", "f8"),  # its first estimate
        ("total", "f8"),  # of that and all values backed up through it
        ("reward", "f8"),  # of the step into it
        ("side", "f4"),
        ("visits", "i4"),
        ("width", "i4"),  # its legal actions, each of which has a slot among its edges
        ("parent", "i4"),
        ("slot", "i4"),  # among its parent's edges
        ("sibling", "i4"),  # the next outcome of the same action
    ]
)
EDGE = np.dtype([("total", "f8"), ("prior", "f4"), ("visits", "i4"), ("child", "i4"), ("action", "i4")])
OPTION = np.dtype(
    [
        ("prior", "f8"),  # PUCT: with its noise. Gumbel: its logarithm, plus the noise
        ("visits", "i8"),  # in this search alone
    ]
)
TREE = np.dtype([("low", "f8"), ("high", "f8"), ("used", "i8")])  # the range of the values at its root

MAX_FOREST_BYTES = 2 << 30
_FIRST_WIDTH = 32


def forest_bytes(trees: int, capacity: int, actions: int) -> int:
    """At first. Positions with more legal actions widen it."""
    return trees * capacity * (NODE.itemsize + EDGE.itemsize * min(actions, _FIRST_WIDTH))


class BatchedTree(NamedTuple):
    """Nodes never move, so a node's place also names its state in the simulator."""

    trees: Array  # [tree] TREE
    places: Array  # [tree, capacity]: the root, the other `used` places, then the free ones
    options: Array  # [tree, slot] OPTION: the root's edges
    nodes: Array  # [place] NODE
    edges: Array  # [place, slot] EDGE

    @staticmethod
    def of(trees: int, capacity: int, actions: int) -> "BatchedTree":
        places, width = np.arange(trees * capacity).reshape(trees, capacity), min(actions, _FIRST_WIDTH)
        options, edges = np.zeros((trees, width), OPTION), np.zeros((places.size, width), EDGE)
        return BatchedTree(np.zeros(trees, TREE), places, options, np.zeros(places.size, NODE), edges)

    @property
    def width(self) -> int:
        return int(self.edges.shape[1])

    def widened(self, width: int) -> "BatchedTree":
        """Most positions allow few of a large game's actions, so slots are added only as they are needed."""
        options, edges = (np.zeros((len(old), width), old.dtype) for old in (self.options, self.edges))
        options[:, : self.width], edges[:, : self.width] = self.options, self.edges
        return self._replace(options=options, edges=edges)
