"""A channel's tables, and the channels that are built in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distrl.core.specs import Array


@dataclass(frozen=True)
class Channel:
    law: Array  # [state, input, output] the output's probability
    next_state: Array  # [state, input, output]
    allowed: Array  # [state, input]

    @property
    def states(self) -> int:
        return len(self.law)

    @cached_property
    def flow(self) -> Array:
        """[state * input, output * state] the probability of each output and next state."""
        arrives = self.next_state[..., None] == np.arange(self.states)
        flow: Array = (self.law[..., None] * arrives).reshape(self.allowed.size, -1)
        return flow

    @cached_property
    def noise_bits(self) -> Array:
        """[state * input] the output's entropy."""
        return entropy_bits(self.law).ravel()

    @cached_property
    def reachable(self) -> Array:
        """[state] whether some inputs lead there from state 0."""
        reached: Array = np.arange(self.states) == 0
        can_happen = (self.law > 0) & self.allowed[..., None]
        for _ in range(self.states):
            reached[self.next_state[reached][can_happen[reached]]] = True
        return reached


def entropy_bits(distribution: Array) -> Array:
    """The entropy over the last axis."""
    bits: Array = -(distribution * np.log2(np.where(distribution > 0, distribution, 1))).sum(-1)
    return bits


def trapdoor(alphabet: int) -> Channel:
    """The input joins the letter in the box. Either comes out, and the other stays."""
    state, sent, output = np.indices((alphabet,) * 3)
    return _input_or_state(np.where(output == sent, state, sent))


def ising(alphabet: int) -> Channel:
    """The output is this input or the one before it."""
    _, sent, _ = np.indices((alphabet,) * 3)
    return _input_or_state(sent)


def _input_or_state(next_state: Array) -> Channel:
    state, sent, output = np.indices(next_state.shape)
    law = 0.5 * (output == sent) + 0.5 * (output == state)
    return Channel(law, next_state, np.ones(law.shape[:2], bool))


BUILT_IN: dict[str, Callable[[int], Channel]] = {"trapdoor": trapdoor, "ising": ising}
