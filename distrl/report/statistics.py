"""Curves, and means over runs with Student's 95% interval."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array

CONFIDENCE = 0.95


class Curve(NamedTuple):
    x: Array  # [point], never falling
    y: Array  # [point]


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # the interval is mean ± margin; one run gives none
    runs: int


class Band(NamedTuple):
    x: Array  # [point], as are the others
    mean: Array
    margin: Array


def estimate(values: Sequence[float]) -> Estimate:
    margin = float(_margin(np.array(values))) if len(values) > 1 else None
    return Estimate(float(np.mean(values)), margin, len(values))


def band(curves: Sequence[Curve], points: int) -> Band | None:
    """Over the stretch that all the curves cover: a mean of those that are left would jump as each ends."""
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


def thinned(curve: Curve, points: int) -> Curve:
    """Neighbours are averaged. The first and last points stay as they are."""
    if (size := len(curve.x)) <= points:
        return curve
    starts = np.concatenate([[0], np.linspace(1, size - 1, points - 1).astype(int)])
    counts = np.diff(starts, append=size)
    return Curve(*(np.add.reduceat(values, starts) / counts for values in curve))


@functools.cache
def critical_t(degrees: int) -> float:
    """The t with P(|T| < t) = CONFIDENCE, by bisection on the angle of t / sqrt(degrees)."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_probability(angle, degrees) < CONFIDENCE else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _central_probability(angle: float, degrees: int) -> float:
    """For whole degrees of freedom, Student's distribution is a finite series in the angle's cosine."""
    is_odd, cosine = degrees % 2, math.cos(angle)
    series, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, degrees - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if is_odd else series


def _margin(values: Array) -> Array:
    """[run, ...] -> [...]"""
    margin: Array = critical_t(len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values))
    return margin
