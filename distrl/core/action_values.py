"""Converts actions between the environment's values and the policy's representation."""

import math

import numpy as np

from distrl.core.interfaces import Distribution
from distrl.core.spaces import LARGEST_REAL_BOUND, Actions, BoxActions, action_leaves
from distrl.core.specs import Array

_AT_BOUND = 1e-6  # relative; about what float32 and a table's digits keep


def centre_and_radius(low: Array, high: Array, wanted: Array | bool = True) -> tuple[Array, Array]:
    """The affine map from [-1, 1] onto each `wanted` pair of finite bounds. Other values get 0 and 1."""
    stretched = wanted & (low > -LARGEST_REAL_BOUND) & (high < LARGEST_REAL_BOUND) & (low < high)
    bottom, top = np.where(stretched, low, -1.0), np.where(stretched, high, 1.0)
    return (top + bottom) / 2, (top - bottom) / 2


class ActionValues:
    """Actions as flat rows [row, value] that hold the leaves of the action space in order.

    A policy differs: it puts discrete choices first and counts them from 0, and if it `rescales`, [-1, 1]
    spans each pair of bounds.
    """

    def __init__(self, actions: Actions, rescales: bool = False) -> None:
        ranges: list[tuple[float, float, bool]] = []
        for leaf in action_leaves(actions):
            if isinstance(leaf, BoxActions):
                ranges += [
                    (-math.inf if low is None else low, math.inf if high is None else high, False)
                    for low, high in zip(leaf.low, leaf.high, strict=True)
                ]
            else:
                ranges += [(at, at + n - 1, True) for at, n in zip(leaf.starts, leaf.choices, strict=True)]
        self.low, self.high, self.is_choice = (np.array(one) for one in zip(*ranges, strict=True))
        self._order = np.argsort(~self.is_choice, kind="stable")
        centre, self._radius = centre_and_radius(self.low, self.high, rescales & ~self.is_choice)
        self._centre = np.where(self.is_choice, self.low, centre)
        bounds = np.abs([self.low, self.high])
        self._tolerance = _AT_BOUND * np.where(bounds < LARGEST_REAL_BOUND, bounds, 0).max(0)

    def __len__(self) -> int:
        return len(self.low)

    def from_policy(self, action: Array) -> Array:
        """Convert to the environment's values, without clipping."""
        values: Array = (
            action.reshape(len(action), -1)[:, self._order.argsort()] * self._radius + self._centre
        )
        return values

    def to_policy(self, values: Array) -> Array:
        action: Array = ((values - self._centre) / self._radius)[:, self._order]
        return action

    def clipped(self, values: Array) -> Array:
        inside: Array = values.clip(self.low, self.high)
        return inside

    def sides(self, values: Array) -> Array:
        """[row, continuous value]: -1 on the lower bound, 1 on the upper bound, and otherwise 0."""
        on_low, on_high = (np.abs(values - bound) <= self._tolerance for bound in (self.low, self.high))
        sides: Array = (on_high.astype(np.int8) - on_low)[:, ~self.is_choice]
        return sides

    def log_prob(self, distribution: Distribution, values: Array) -> Array | None:
        """[row], with densities in the environment's units. A value on a bound counts as clipped to it."""
        sides = self.sides(values)
        own = distribution.log_prob(self.to_policy(values), sides)
        return None if own is None else own - (sides == 0) @ np.log(self._radius[~self.is_choice])
