"""An action as one flat row of the environment's values, and its relation to a policy's own terms."""

import math

import numpy as np

from distrl.core.interfaces import Distribution
from distrl.core.spaces import LARGEST_REAL_BOUND, Actions, BoxActions, DiscreteActions, action_leaves
from distrl.core.specs import Array

_AT_BOUND = 1e-6  # relative; about what float32 and a table's digits keep


def centre_and_radius(low: Array, high: Array, wanted: Array | bool = True) -> tuple[Array, Array]:
    """What maps [-1, 1] onto each `wanted` pair of real bounds. Other values get 0 and 1."""
    stretched = wanted & (low > -LARGEST_REAL_BOUND) & (high < LARGEST_REAL_BOUND) & (low < high)
    bottom, top = np.where(stretched, low, -1.0), np.where(stretched, high, 1.0)
    return (top + bottom) / 2, (top - bottom) / 2


class ActionValues:
    """A row holds the leaves of the action space in order. A policy puts choices first, counts them from
    zero, and if it `rescales` spans each pair of bounds with [-1, 1]. Arrays are [row, value].
    """

    def __init__(self, actions: Actions, rescales: bool = False) -> None:
        places: list[tuple[float, float, bool]] = []
        for leaf in action_leaves(actions):
            if isinstance(leaf, BoxActions):
                places += [
                    (-math.inf if low is None else low, math.inf if high is None else high, False)
                    for low, high in zip(leaf.low, leaf.high, strict=True)
                ]
            else:
                starts = (leaf.start,) if isinstance(leaf, DiscreteActions) else leaf.starts
                places += [(at, at + n - 1, True) for at, n in zip(starts, leaf.choices, strict=True)]
        self.low, self.high, self.is_choice = (np.array(one) for one in zip(*places, strict=True))
        self._order = np.argsort(~self.is_choice, kind="stable")
        centre, self._radius = centre_and_radius(self.low, self.high, rescales & ~self.is_choice)
        self._centre = np.where(self.is_choice, self.low, centre)
        bounds = np.abs([self.low, self.high])
        self._slack = _AT_BOUND * np.where(bounds < LARGEST_REAL_BOUND, bounds, 0).max(0)

    def __len__(self) -> int:
        return len(self.low)

    def from_policy(self, action: Array) -> Array:
        """Not clipped."""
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
        """[row, continuous value] -1 on its lower bound and 1 on its upper; 0 between them, or beyond."""
        on_low, on_high = (np.abs(values - bound) <= self._slack for bound in (self.low, self.high))
        sides: Array = (on_high.astype(np.int8) - on_low)[:, ~self.is_choice]
        return sides

    def log_prob(self, distribution: Distribution, values: Array) -> Array | None:
        """[row], with densities in the environment's units. A value on a bound was clipped to it."""
        sides = self.sides(values)
        own = distribution.log_prob(self.to_policy(values), sides)
        return None if own is None else own - (sides == 0) @ np.log(self._radius[~self.is_choice])
