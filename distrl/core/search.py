"""The interfaces of tree search: the simulator that it steps, and the plan that it returns.

A simulator keeps a state for each numbered node, and the search chooses the node of each new state. Rewards
are the first player's. A state's `side` is 1 if that player is to move, -1 if the other is, and 0 at the end.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrl.core.spaces import ActionLayout
from distrl.core.specs import Array, Arrays

NO_NODE = -1


class SimulatedStep(NamedTuple):
    """The results of a batch of simulated steps."""

    obs: Arrays  # [row, ...]
    mask: Array | None  # [row, action]; meaningless in a final state
    reward: Array  # [row] float64
    side: Array  # [row] float64


class Simulator(Protocol):
    @property
    def is_random(self) -> bool:
        """Whether a step has been seen to have several outcomes."""

    def reserve(self, nodes: int) -> None:
        """Allocate this many nodes."""

    def begin(self, envs: Sequence[Any], nodes: Array) -> AbstractContextManager[Array]:
        """Put the environments' current states in these nodes, and give their sides.

        Call `step` only inside this context.
        """

    def step(self, sources: Array, actions: Any, targets: Array) -> SimulatedStep:
        """Take `actions` from the states in the nodes `sources`, and put the results in `targets`."""

    def predicted(self, nodes: Array, obs: Arrays, mask: Array | None) -> Array:
        """Return [env] whether the real step led to the state in each node. A node may be `NO_NODE`."""


class Plan(NamedTuple):
    columns: Arrays  # `action`, and the algorithm's others
    reward: Array  # [env] the immediate reward that the search expects
    node: Array  # [env] the node of the expected next state, or `NO_NODE`


class Planner(Protocol):
    def plan(self, envs: Sequence[Any], inputs: Arrays, so_far: Array, explores: bool) -> Plan:
        """`so_far` [env, 2] has each episode's length and return. `inputs` may lack the observation."""

    def follow(self, obs: Arrays, mask: Array | None, ended: Array) -> None:
        """Report where the last plan's actions led, so that the matching subtrees can be reused."""


class JointActions:
    """One number for each combination of the choices in an action's discrete branches."""

    def __init__(self, layout: ActionLayout) -> None:
        self._branches, self._is_one = layout.branches, layout.is_one_choice
        self.count = math.prod(layout.branches)

    def split(self, joint: Array) -> Array:
        """[row] -> the `action` column."""
        if self._is_one:
            return joint
        return np.stack(np.unravel_index(joint, self._branches), 1).astype(np.float32)

    def legal(self, mask: Array | None, rows: int) -> Array:
        """The branches' masks, side by side -> [row, joint action]."""
        if mask is None:
            return np.ones((rows, self.count), bool)
        if self._is_one:
            return mask
        legal = np.ones((rows, 1), bool)
        for branch in np.split(mask, np.cumsum(self._branches)[:-1], 1):
            legal = (legal[:, :, None] & branch[:, None]).reshape(rows, -1)
        return legal


def random_legal(legal: Array, rng: np.random.Generator) -> Array:
    """[row, action] -> [row], evenly among each row's legal actions."""
    chosen: Array = np.where(legal, rng.random(legal.shape), -1).argmax(1)
    return chosen
