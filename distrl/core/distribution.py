"""How likely each of a policy's actions is, for recording episodes and judging from them."""

from typing import NamedTuple, Protocol

import numpy as np

from distrl.core.specs import Array, Arrays

DRAW = "draw"  # among `explore`'s columns, the action before it was clipped, if later steps depend on that


class Distribution(Protocol):
    """Over actions [row, value] in a policy's own terms: choices from zero, then continuous values."""

    @property
    def shares(self) -> Array:
        """[row, choice] the probabilities, if an action is one choice."""

    def log_prob(self, action: Array, sides: Array) -> Array | None:
        """[row], or None if continuous values have no density.

        Where `sides` [row, continuous value] is -1 or 1, the value was clipped at its lower or upper bound,
        and counts with the probability of everything beyond.
        """

    def draw(self, rng: np.random.Generator) -> Array: ...

    def best(self) -> Array:
        """The noise-free action."""


class Retraced(NamedTuple):
    distribution: Distribution
    columns: Arrays  # what acting would have noted for its next steps, had it drawn the given action
