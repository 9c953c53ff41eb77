"""The receiver's belief about the state, and what one use of the channel does to it."""

import numpy as np

from distrl.core.specs import Array
from distrl.envs.channels.channel import Channel, entropy_bits


def input_probabilities(channel: Channel, logits: Array) -> Array:
    """u(x|s) as [chain, state, input], for logits [chain, state * input]."""
    logits = np.where(
        channel.allowed, np.reshape(logits, (-1, *channel.allowed.shape)).astype(float), -np.inf
    )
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
