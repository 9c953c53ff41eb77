"""The long-run information rate of a policy, which is a lower bound on the feedback capacity."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from distrl.agent.loading import load_acting
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.errors import RunError
from distrl.core.specs import Array
from distrl.envs.channels.beliefs import first_beliefs, input_probabilities, use_channel
from distrl.envs.channels.channel import Channel
from distrl.envs.channels.tables import read_channel

_MOST_CHAINS, _LEAST_CHAINS, _MOST_ACTIONS = 4096, 256, 1 << 17
_STRETCHES = (600, 1500, 3000, 6000, 12_000, 24_000)  # in steps
_LEAST_ERROR = 1e-6  # covers what the weights leave of a periodic chain's swing
_FORGOTTEN = 1e-3  # the share of the states' distribution that may still be owed to the start
_AVOIDED = 1e-3  # an input this rare is one that the policy's bounded logits cannot rule out


@dataclass(frozen=True)
class Rate:
    rate_bits: float
    std_error: float


def channel_of(config: Config) -> Channel:
    return read_channel(config.env_args["channel"], config.env_args.get("alphabet"))


def measure_rate(checkpoint: Checkpoint) -> Rate:
    channel = channel_of(checkpoint.config)
    chains = min(max(_MOST_ACTIONS // channel.allowed.size, _LEAST_CHAINS), _MOST_CHAINS)
    usage = np.zeros(channel.allowed.shape)
    rewards = _rewards(checkpoint, channel, chains, usage)
    return settled_rate(rewards, lambda steps: remembered(channel, usage, steps))


def settled_rate(rewards: Iterator[Array], remembers: Callable[[int], float] = lambda steps: 0.0) -> Rate:
    """From each step's rewards [chain]: the mean of the first stretch that agrees with the one before.

    `remembers` says how much of the start is left after some steps, which may be too slow to show as drift.
    """
    later, taken = _weighted_means(rewards, _STRETCHES[0]), _STRETCHES[0]
    for steps in _STRETCHES[1:]:
        earlier, later = later, _weighted_means(rewards, steps)
        drift = abs(float((later - earlier).mean()))
        if drift <= 3 * _error(later - earlier) and remembers(taken + steps // 2) < _FORGOTTEN:
            return Rate(max(float(later.mean()), 0.0), _error(later))
        taken += steps
        if remembers(sum(_STRETCHES)) >= _FORGOTTEN:
            break
    raise RunError(
        f"The channel does not forget its start within {sum(_STRETCHES):,} steps under the trained policy, "
        "so a measured rate could lie above the capacity. Look for very small probabilities that change the "
        "state: set them to 0 for the rate before such a change, or make state 0 the one that they lead to."
    )


def remembered(channel: Channel, usage: Array, steps: int) -> float:
    """The total variation between the states' distribution after `steps` and in the long run.

    `usage` [state, input] counts the policy's inputs. The tables give the rest, however seldom it happens.
    """
    weights = np.where(usage.any(1, keepdims=True), usage, channel.allowed)
    weights *= weights >= _AVOIDED * weights.sum(1, keepdims=True)
    by_input = channel.flow.reshape(*usage.shape, -1, channel.states).sum(2)
    moves = np.einsum("si,sit->st", weights / weights.sum(1, keepdims=True), by_input)
    far = lazy = (moves + np.eye(channel.states)) / 2  # half as fast, and without a period
    for _ in range(64):
        far = far @ far
        far /= far.sum(1, keepdims=True)
    return float(np.abs(np.linalg.matrix_power(lazy, 2 * steps)[0] - far[0]).sum() / 2)


def _weighted_means(rewards: Iterator[Array], steps: int) -> Array:
    """Weights that rise and fall smoothly cancel a swing of any short period."""
    weights = np.sin(np.linspace(0, np.pi, steps)) ** 4
    return np.asarray(sum(weight * next(rewards) for weight in weights / weights.sum()))


def _error(means: Array) -> float:
    """The chains are independent, so the spread of their means gives it."""
    return math.hypot(means.std(ddof=1) / math.sqrt(len(means)), _LEAST_ERROR)


def _rewards(checkpoint: Checkpoint, channel: Channel, chains: int, usage: Array) -> Iterator[Array]:
    """Adds to `usage` [state, input] how often each pair comes up."""
    rng = np.random.default_rng(checkpoint.config.seed)
    parts, acting = load_acting(checkpoint, chains, rng)
    window, belief = Window(parts.views, parts.connectors, chains), first_beliefs(channel, chains)
    for step in itertools.count():
        obs = parts.connectors.record(parts.reader.observations.batched(belief))
        chosen = acting.exploit(window.inputs(obs))
        logits = parts.action_connectors.action(chosen["action"])
        if step % 512 < 64:  # a run of steps covers any period, and an eighth of them costs little
            usage += np.einsum("cs,csi->si", belief, input_probabilities(channel, logits))
        bits, belief = use_channel(channel, belief, logits, rng)
        window.note(chosen | {"reward": bits, "valid": True})
        window.advance()
        yield bits
