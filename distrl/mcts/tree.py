"""The arrays that hold a batch of search trees, and the records that go in and out of a search.

Values and rewards in a tree are from the first player's point of view.
"""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array

NODE = np.dtype(
    [
        ("value", "f8"),  # the estimate that it got when it was expanded
        ("value_sum", "f8"),  # that estimate plus every value backed up through it
        ("reward", "f8"),  # of the step that led here
        ("side", "f4"),  # 1 or -1 for the player to move, 0 if the node is terminal
        ("visits", "i4"),
        ("width", "i4"),  # the number of legal actions, each of which has a slot in `edges`
        ("parent", "i4"),
        ("slot", "i4"),  # of the parent's edge that leads here
        ("sibling", "i4"),  # the next outcome of the same action, if steps are random
    ]
)
EDGE = np.dtype([("value_sum", "f8"), ("prior", "f4"), ("visits", "i4"), ("child", "i4"), ("action", "i4")])
ROOT_EDGE = np.dtype(
    [
        ("prior", "f8"),  # PUCT: the prior mixed with noise. Gumbel: the log prior plus noise
        ("visits", "i8"),  # in this search, not counting those of a reused subtree
    ]
)
TREE = np.dtype([("low", "f8"), ("high", "f8"), ("used", "i8")])  # the root's value range; nodes in use

MAX_TREE_BYTES = 2 << 30
_INITIAL_WIDTH = 32


def tree_bytes(trees: int, capacity: int, actions: int) -> int:
    """The initial size of a `BatchedTree`. It grows if a state has more legal actions than it has slots."""
    return trees * capacity * (NODE.itemsize + EDGE.itemsize * min(actions, _INITIAL_WIDTH))


class BatchedTree(NamedTuple):
    """Nodes never move, so a node's id also identifies its state in the simulator."""

    trees: Array  # [tree] TREE
    node_ids: Array  # [tree, capacity]: the root, then the other nodes in use, then the free ones
    root_edges: Array  # [tree, slot] ROOT_EDGE
    nodes: Array  # [node] NODE
    edges: Array  # [node, slot] EDGE

    @staticmethod
    def empty(trees: int, capacity: int, actions: int) -> "BatchedTree":
        node_ids, width = np.arange(trees * capacity).reshape(trees, capacity), min(actions, _INITIAL_WIDTH)
        root_edges, edges = np.zeros((trees, width), ROOT_EDGE), np.zeros((node_ids.size, width), EDGE)
        return BatchedTree(np.zeros(trees, TREE), node_ids, root_edges, np.zeros(node_ids.size, NODE), edges)

    @property
    def width(self) -> int:
        return int(self.edges.shape[1])

    def widened(self, width: int) -> "BatchedTree":
        """Most positions allow few of a large game's actions, so slots are added only as they are needed."""
        root_edges, edges = (np.zeros((len(old), width), old.dtype) for old in (self.root_edges, self.edges))
        root_edges[:, : self.width], edges[:, : self.width] = self.root_edges, self.edges
        return self._replace(root_edges=root_edges, edges=edges)


class Leaves(NamedTuple):
    """New states with their evaluations."""

    logits: Array  # [row, action or more] float32
    legal: Array  # [row, action]
    value: Array  # [row] float64, for the side to move
    reward: Array  # [row] float64
    side: Array  # [row] float64


class SearchOutput(NamedTuple):
    policy: Array  # [tree, action]: PUCT's visit distribution, or Gumbel's improved policy
    best: Array  # [tree] the chosen action
    value: Array  # [tree] for the first player

    @staticmethod
    def zeros(trees: int, actions: int) -> "SearchOutput":
        policy = np.zeros((trees, actions), np.float32)
        return SearchOutput(policy, np.zeros(trees, np.int64), np.zeros(trees))
