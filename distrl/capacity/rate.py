"""Measures the long-run information rate of a policy, which is a lower bound on the feedback capacity."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from distrl.agent.spec import load_acting
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.errors import RunError
from distrl.core.specs import Array
from distrl.envs.channels.channel import Channel, first_beliefs, input_probabilities, use_channel
from distrl.envs.channels.tables import read_channel

_MAX_CHAINS, _MIN_CHAINS, _MAX_LOGITS = 4096, 256, 1 << 17
_SPAN_STEPS = (600, 1500, 3000, 6000, 12_000, 24_000)
_MIN_ERROR = 1e-6  # covers the oscillation of a periodic chain that the weights do not cancel
_MAX_DISTANCE = 1e-3  # from the stationary distribution, at which the start counts as forgotten
_MIN_INPUT_SHARE = 1e-3  # a rarer input counts as unused, since bounded logits cannot reach zero


@dataclass(frozen=True)
class Rate:
    rate_bits: float
    std_error: float


def channel_of(config: Config) -> Channel:
    return read_channel(config.env_args["channel"], config.env_args.get("alphabet"))


def measure_rate(checkpoint: Checkpoint) -> Rate:
    channel = channel_of(checkpoint.config)
    chains = min(max(_MAX_LOGITS // channel.allowed.size, _MIN_CHAINS), _MAX_CHAINS)
    usage = np.zeros(channel.allowed.shape)
    rewards = _rewards(checkpoint, channel, chains, usage)
    return converged_rate(rewards, lambda steps: distance_to_stationary(channel, usage, steps))


def converged_rate(rewards: Iterator[Array], distance: Callable[[int], float] = lambda steps: 0.0) -> Rate:
    """Averages the rewards [chain] of each step over growing spans, until two in a row agree.

    `distance` is `distance_to_stationary` after some steps. It catches mixing too slow to show as drift.
    """
    later, taken = _weighted_means(rewards, _SPAN_STEPS[0]), _SPAN_STEPS[0]
    for steps in _SPAN_STEPS[1:]:
        earlier, later = later, _weighted_means(rewards, steps)
        drift = abs(float((later - earlier).mean()))
        if drift <= 3 * _standard_error(later - earlier) and distance(taken + steps // 2) < _MAX_DISTANCE:
            return Rate(max(float(later.mean()), 0.0), _standard_error(later))
        taken += steps
        if distance(sum(_SPAN_STEPS)) >= _MAX_DISTANCE:
            break
    raise RunError(
        f"The channel does not forget its start within {sum(_SPAN_STEPS):,} steps under the trained policy, "
        "so a measured rate could lie above the capacity. Look for very small probabilities that change the "
        "state: set them to 0 for the rate before such a change, or make state 0 the one that they lead to."
    )


def distance_to_stationary(channel: Channel, usage: Array, steps: int) -> float:
    """The total variation between the states' distribution after `steps` and in the long run.

    `usage` [state, input] counts the policy's inputs. The transitions come from the channel's tables,
    so that even the rarest counts.
    """
    weights = np.where(usage.any(1, keepdims=True), usage, channel.allowed)
    weights *= weights >= _MIN_INPUT_SHARE * weights.sum(1, keepdims=True)
    by_input = channel.flow.reshape(*usage.shape, -1, channel.states).sum(2)
    moves = np.einsum("si,sit->st", weights / weights.sum(1, keepdims=True), by_input)
    stationary = lazy = (moves + np.eye(channel.states)) / 2  # half as fast, and without a period
    for _ in range(64):
        stationary = stationary @ stationary
        stationary /= stationary.sum(1, keepdims=True)
    return float(np.abs(np.linalg.matrix_power(lazy, 2 * steps)[0] - stationary[0]).sum() / 2)


def _weighted_means(rewards: Iterator[Array], steps: int) -> Array:
    """Weights that rise and fall smoothly cancel an oscillation of any short period."""
    weights = np.sin(np.linspace(0, np.pi, steps)) ** 4
    return np.asarray(sum(weight * next(rewards) for weight in weights / weights.sum()))


def _standard_error(means: Array) -> float:
    """The chains are independent, so the spread of their means gives it."""
    return math.hypot(means.std(ddof=1) / math.sqrt(len(means)), _MIN_ERROR)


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
