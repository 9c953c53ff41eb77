"""Curves, and means over runs with Student's 95% interval."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array

CONFIDENCE = 0.95


class Curve(NamedTuple):
    x: Array  # [point], never decreasing
    y: Array  # [point]


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # the interval is mean ± margin; one run gives none
    runs: int


class Band(NamedTuple):
    x: Array  # [point]
    mean: Array  # [point]
    margin: Array  # [point]

    def outline(self) -> tuple[Array, Array]:
        """A polygon's x and y: along the upper edge, and back along the lower."""
        upper, lower = self.mean + self.margin, self.mean - self.margin
        return np.append(self.x, self.x[::-1]), np.append(upper, lower[::-1])


def estimate(values: Sequence[float]) -> Estimate:
    margin = float(_margin(np.array(values))) if len(values) > 1 else None
    return Estimate(float(np.mean(values)), margin, len(values))


def mean_band(curves: Sequence[Curve], points: int) -> Band | None:
    """Covers only the range of x that all the curves share, or the mean would jump where one ends."""
    if len(curves) < 2:
        return None
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    if start > end:
        return None
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(start <= x) & (x <= end)]
    if len(x) > points:
        x = np.linspace(start, end, points)
    values = np.array([np.interp(x, *curve) for curve in curves])  # [run, point]
    return Band(x, values.mean(0), _margin(values))


def downsample(curve: Curve, points: int) -> Curve:
    """Averages neighbouring points. The first and last points stay as they are."""
    if (size := len(curve.x)) <= points:
        return curve
    starts = np.concatenate([[0], np.linspace(1, size - 1, points - 1).astype(int)])
    counts = np.diff(starts, append=size)
    return Curve(*(np.add.reduceat(values, starts) / counts for values in curve))


@functools.cache
def critical_t(degrees: int) -> float:
    """The t with P(|T| < t) = CONFIDENCE, for Student's T. SciPy would add 140 MB to an install for this.

    With T = sqrt(degrees) * tan(angle), the angle's density is proportional to cos(angle)^(degrees - 1).
    """
    angles = np.linspace(0, np.pi / 2, 10_001)
    probability = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1))  # the midpoint rule
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE, probability / probability[-1], angles[1:]))


def _margin(values: Array) -> Array:
    """[run, ...] -> [...]"""
    margin: Array = critical_t(len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values))
    return margin
