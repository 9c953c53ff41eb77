"""The long-run information rate of a policy, which is a lower bound on the feedback capacity."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from distrl.agent.loading import load_acting
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.specs import Array
from distrl.envs.channels.beliefs import first_beliefs, use_channel
from distrl.envs.channels.channel import Channel
from distrl.envs.channels.tables import read_channel

log = logging.getLogger(__name__)

_MOST_CHAINS, _LEAST_CHAINS, _MOST_ACTIONS = 4096, 256, 1 << 17
_STRETCHES = (600, 1500, 3000, 6000, 12_000, 24_000)  # in steps
_LEAST_ERROR = 1e-6  # covers what the weights leave of a periodic chain's swing


@dataclass(frozen=True)
class Rate:
    rate_bits: float
    std_error: float


def channel_of(config: Config) -> Channel:
    return read_channel(config.env_args["channel"], config.env_args.get("alphabet"))


def measure_rate(checkpoint: Checkpoint) -> Rate:
    channel = channel_of(checkpoint.config)
    chains = min(max(_MOST_ACTIONS // channel.allowed.size, _LEAST_CHAINS), _MOST_CHAINS)
    return settled_rate(_rewards(checkpoint, channel, chains))


def settled_rate(rewards: Iterator[Array]) -> Rate:
    """From each step's rewards [chain]: the mean of the first stretch that agrees with the one before."""
    later = _weighted_means(rewards, _STRETCHES[0])
    for steps in _STRETCHES[1:]:
        earlier, later = later, _weighted_means(rewards, steps)
        if (drift := abs(float((later - earlier).mean()))) <= 3 * _error(later - earlier):
            return Rate(max(float(later.mean()), 0.0), _error(later))
    log.warning(
        "After %s steps the rate still moves by %.2g bits, so the channel has not forgotten its start. The "
        "rate may lie on either side of the capacity; its error includes that drift.",
        *(f"{sum(_STRETCHES):,}", drift),
    )
    return Rate(max(float(later.mean()), 0.0), math.hypot(_error(later), drift))


def _weighted_means(rewards: Iterator[Array], steps: int) -> Array:
    """Weights that rise and fall smoothly cancel a swing of any short period."""
    weights = np.sin(np.linspace(0, np.pi, steps)) ** 4
    return np.asarray(sum(weight * next(rewards) for weight in weights / weights.sum()))


def _error(means: Array) -> float:
    """The chains are independent, so the spread of their means gives it."""
    return math.hypot(means.std(ddof=1) / math.sqrt(len(means)), _LEAST_ERROR)


def _rewards(checkpoint: Checkpoint, channel: Channel, chains: int) -> Iterator[Array]:
    rng = np.random.default_rng(checkpoint.config.seed)
    parts, acting = load_acting(checkpoint, chains, rng)
    window, belief = Window(parts.views, parts.connectors, chains), first_beliefs(channel, chains)
    while True:
        obs = parts.connectors.record(parts.reader.observations.batched(belief))
        chosen = acting.exploit(window.inputs(obs))
        bits, belief = use_channel(channel, belief, parts.action_connectors.action(chosen["action"]), rng)
        window.note(chosen | {"reward": bits, "valid": True})
        window.advance()
        yield bits
