"""Noise that is added to a deterministic policy's action."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from distrl.core.rewards import Values
from distrl.core.settings import NonNegative, Number, Positive, Schedule, Settings
from distrl.core.specs import Array


class NoiseSettings(Settings):
    """The `ddpg.noise` section of a config. Its unit is half of an action's range."""

    kind: Literal["ou", "gaussian"] = "ou"
    """`ou` is the Ornstein-Uhlenbeck process dx = theta (mean - x) dt + sigma dW. `gaussian` is mean +
    sigma N(0, 1), drawn anew at each step.
    Default varies: for TD3 `gaussian`.
    """
    sigma: Schedule = Schedule(start=0.1, end=0.1)
    """The scale of the noise. It is sent with the weights, so an actor that joins late has the current
    value.
    """
    mean: Number = 0.0
    """The mean of the noise."""
    theta: NonNegative = 0.15
    """How fast `ou` noise returns to its mean."""
    dt: Positive = 1.0
    """The length of one step in time, for `ou` noise."""
    start: Number | None = None
    """The value of `ou` noise before an episode's first step.
    Default: `mean`.
    """
    ladder: Annotated[Positive, Field(le=100)] = 1.0
    """Gives each actor its own scale: `sigma` for the first, this factor times `sigma` for the last, and a
    geometric series in between. It has no effect with `actors=1`.
    """

    @property
    def initial_value(self) -> float:
        return self.mean if self.start is None else self.start

    def ladder_factor(self, position: float) -> float:
        """The factor on sigma for the actor at `position`, from 0 for the first to 1 for the last."""
        return math.pow(self.ladder, position)


def ornstein_uhlenbeck(
    value: Array, settings: NoiseSettings, sigma: float, rng: np.random.Generator
) -> Array:
    expected, std = ornstein_uhlenbeck_moments(value, settings, sigma)
    later: Array = expected + std * rng.standard_normal(value.shape, np.float32)
    return later


def ornstein_uhlenbeck_moments(value: Values, settings: NoiseSettings, sigma: float) -> tuple[Values, float]:
    """The mean and deviation of the value `dt` later, of dx = theta (mean - x) dt + sigma dW.

    The step is exact, so at any dt the variance settles at sigma^2 / (2 theta), and the correlation over
    k steps is exp(-theta k dt).
    """
    theta, dt, mean = settings.theta, settings.dt, settings.mean
    variance = -math.expm1(-2 * theta * dt) / (2 * theta) if theta else dt
    return mean + (value - mean) * math.exp(-theta * dt), sigma * math.sqrt(variance)
