"""A channel's tables, the built-in channels, and how one use of a channel updates the receiver's belief."""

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


def input_probabilities(channel: Channel, logits: Array) -> Array:
    """u(x|s) as [chain, state, input], for logits [chain, state * input]."""
    logits = np.reshape(logits, (-1, *channel.allowed.shape)).astype(float)
    logits = np.where(channel.allowed, logits, -np.inf)
    weights = np.exp(logits - logits.max(2, keepdims=True))
    probabilities: Array = weights / weights.sum(2, keepdims=True)
    return probabilities


def use_channel(
    channel: Channel, belief: Array, logits: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """I(X,S;Y) in bits [chain], and the belief [chain, state] after an output is drawn."""
    chains = len(belief)
    joint = (belief[:, :, None] * input_probabilities(channel, logits)).reshape(chains, -1)
    mass = (joint @ channel.flow).reshape(chains, -1, channel.states)
    outputs = mass.sum(2)
    below = outputs.cumsum(1)
    # Scaled by the total, so that rounding never draws an output that cannot happen.
    drawn = (below > rng.random((chains, 1)) * below[:, -1:]).argmax(1)
    reached = mass[np.arange(chains), drawn]
    return entropy_bits(outputs) - joint @ channel.noise_bits, reached / reached.sum(1, keepdims=True)


def first_beliefs(channel: Channel, chains: int, rng: np.random.Generator | None = None) -> Array:
    """Beliefs [chain, state] that are certain of state 0, or with `rng` random over reachable states."""
    belief = np.zeros((chains, channel.states))
    if rng is None:
        belief[:, 0] = 1
    else:  # a concentration below 1 favours the faces of the simplex, where good policies stay
        belief[:, channel.reachable] = rng.dirichlet(np.full(channel.reachable.sum(), 0.5), chains)
    return belief
