"""Noise that is correlated in time, which an actor gives to a policy with normal actions while it trains.

Each value follows x_t = c x_{t-1} + sqrt(1 - c^2) e_t, with e_t standard normal and c = 0 at an episode's
first step. So each x_t is standard normal too. Only actors hold this state, and a loaded policy has none.
"""

import math
from typing import Protocol, runtime_checkable

import numpy as np

from distrl.core.specs import Array, Arrays

# Inputs [env, value] of an acting half: x_t, and its mean and deviation given the steps before it.
NOISE, NOISE_MEAN, NOISE_STD = "state/noise", "state/noise_mean", "state/noise_std"


def correlation_of(time: float) -> float:
    """The correlation between consecutive steps that falls to 1/e in `time` steps."""
    return math.exp(-1 / time) if time > 0 else 0.0


@runtime_checkable
class CorrelatesNoise(Protocol):
    """An algorithm whose acting halves use the input `NOISE`, if it is there, in place of their own noise."""

    def noise_correlation(self, version: int) -> float:
        """The correlation between consecutive steps for a policy version. It never rises."""


class CorrelatedNoise:
    def __init__(self, algorithm: CorrelatesNoise, slots: int, size: int, rng: np.random.Generator) -> None:
        self._algorithm, self._rng = algorithm, rng
        self._values = np.zeros((slots, size), np.float32)
        self._continues = np.zeros((slots, 1), np.float32)

    def load(self, version: int) -> None:
        self._correlation = self._algorithm.noise_correlation(version)

    def step(self, slots: Array | slice) -> Arrays:
        """The inputs for these environments' next actions. There are none once the correlation is zero."""
        if not self._correlation:
            return {}
        correlation = self._continues[slots] * self._correlation
        mean, std = correlation * self._values[slots], np.sqrt(1 - correlation * correlation)
        values = mean + std * self._rng.standard_normal(mean.shape, np.float32)
        self._values[slots], self._continues[slots] = values, 1
        return {NOISE: values, NOISE_MEAN: mean, NOISE_STD: std}

    def restart(self, slots: Array | slice) -> None:
        """Keeps episodes independent of each other, as off-policy evaluation takes them to be."""
        self._continues[slots] = 0
