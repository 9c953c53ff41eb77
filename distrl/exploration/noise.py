"""Noise that is added to a deterministic policy's action."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from distrl.core.schedule import Schedule
from distrl.core.settings import NonNegative, Number, Positive, Settings
from distrl.core.specs import Array


class NoiseSettings(Settings):
    """In units of half an action's range."""

    kind: Literal["ou", "gaussian"] = "ou"
    """`ou` is dx = theta (mean - x) dt + sigma dW. `gaussian` is mean + sigma N(0, 1).
    Default varies: for TD3 `gaussian`.
    """
    sigma: Schedule = Schedule(start=0.1, end=0.1)
    """The scale. It travels with the parameters, so an actor that joins late has the current value."""
    mean: Number = 0.0
    """What the noise is centred on."""
    theta: NonNegative = 0.15
    """How fast `ou` returns to the mean."""
    dt: Positive = 1.0
    """The length of a step, for `ou`."""
    start: Number | None = None
    """The value of `ou` before an episode's first step.
    Default: `mean`.
    """
    ladder: Annotated[Positive, Field(le=100)] = 1.0
    """The last of `actors` actors has this times sigma; those between are spaced geometrically. The first has
    sigma itself, so with `actors=1` this does nothing.
    """

    @property
    def first_value(self) -> float:
        return self.mean if self.start is None else self.start

    def rung(self, place: float) -> float:
        """The factor on sigma for the actor at `place`, from 0 for the first to 1 for the last."""
        return math.pow(self.ladder, place)


def ornstein_uhlenbeck(
    value: Array, settings: NoiseSettings, sigma: float, rng: np.random.Generator
) -> Array:
    expected, spread = ornstein_uhlenbeck_law(value, settings, sigma)
    later: Array = expected + spread * rng.standard_normal(value.shape, np.float32)
    return later


def ornstein_uhlenbeck_law(value: Array, settings: NoiseSettings, sigma: float) -> tuple[Array, float]:
    """The mean and deviation of the value `dt` later, of dx = theta (mean - x) dt + sigma dW.

    The step is exact, so at any dt the variance settles at sigma^2 / (2 theta), and the correlation over
    k steps is exp(-theta k dt).
    """
    theta, dt, mean = settings.theta, settings.dt, settings.mean
    variance = -math.expm1(-2 * theta * dt) / (2 * theta) if theta else dt
    return mean + (value - mean) * math.exp(-theta * dt), sigma * math.sqrt(variance)
