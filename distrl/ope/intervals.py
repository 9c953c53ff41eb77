"""Bootstrap confidence intervals that hold the true value at least 95 times in 100.

The percentile bootstrap alone falls short of that, since it knows only the episodes that were logged. So an
interval leaves out less than 5% of the resamples, and has a margin for rare outcomes, as Bernstein's
inequality does.
"""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes
from distrl.ope.diagnostics import UNSEEN_EVENTS, Support
from distrl.ope.problem import Problem, TableSupport

RESAMPLES = 1000
_MAX_GROUPS = 2000
_TAIL = 0.015


class BootstrapMean(NamedTuple):
    value: float
    resampled: Array  # [resample]
    per_episode: Array  # [episode] the terms whose mean is the value

    def plus(self, other: "BootstrapMean", times: float = 1) -> "BootstrapMean":
        return BootstrapMean(
            self.value + times * other.value,
            self.resampled + times * other.resampled,
            self.per_episode + times * other.per_episode,
        )


class Margin(NamedTuple):
    below: float = 0.0
    above: float = 0.0


class Bootstrap:
    """Resamples of the episodes, the same for every estimator. Many episodes are drawn in random groups."""

    def __init__(self, episodes: Episodes, rng: np.random.Generator) -> None:
        self.episodes, groups = episodes, min(episodes.count, _MAX_GROUPS)
        self.group = rng.permutation(episodes.count) % groups  # [episode]
        draws = rng.integers(groups, size=(RESAMPLES, groups))
        self.counts = np.array([np.bincount(row, minlength=groups) for row in draws], float)  # of each group
        self._sizes = self.counts @ np.bincount(self.group)

    def mean(self, values: Array) -> BootstrapMean:
        """The mean of `values` [episode]."""
        resampled = self.counts @ np.bincount(self.group, values) / self._sizes
        return BootstrapMean(float(values.mean()), resampled, values)

    def interval(self, mean: BootstrapMean, margin: Margin, is_skewed: bool = False) -> list[float]:
        """The percentile interval, widened for skewed terms to hold the bootstrap-t's, plus the margin."""
        samples = [mean.resampled, self._studentized(mean.per_episode)] if is_skewed else [mean.resampled]
        low, high = np.quantile(samples, [_TAIL, 1 - _TAIL], axis=1)
        return [float(low.min() - margin.below), float(high.max() + margin.above)]

    def _studentized(self, values: Array) -> Array:
        """[resample] Efron's bootstrap-t of the mean of `values` [episode].

        Skewed weights make a low mean look precise. The bootstrap-t stretches the interval towards the rare
        large values that the sample may lack.
        """
        mean, size = values.mean(), np.ptp(values) or 1.0
        centred = (values - mean) / size
        first, second = self.mean(centred), self.mean(centred**2)
        variance = second.resampled - first.resampled**2
        stretch = np.sqrt(second.value / np.where(variance > 1e-12 * second.value, variance, np.inf))
        studentized: Array = mean - size * first.resampled * stretch
        return studentized


def weights_margin(problem: Problem, value: float, support: Support) -> Margin:
    """Allows for episodes that the logs happen to lack, which weigh at least as much as any logged one."""
    effective = support.diagnostics.effective_sample_size or 1.0
    unseen = max(UNSEEN_EVENTS / effective, support.max_weight_share)
    return _margin(problem, value, unseen + support.unsupported_episodes)


def table_margin(problem: Problem, value: float, table: TableSupport) -> Margin:
    """Allows for outcomes that a tabular model lacks, and for a time limit beyond the longest episode."""
    below, above = _margin(problem, value, UNSEEN_EVENTS * table.max_step_weight + table.unsupported_episodes)
    return Margin(below + max(table.late_value, 0), above + max(-table.late_value, 0))


def _margin(problem: Problem, value: float, share: float) -> Margin:
    """How far the value would move if that share of its episodes had the lowest return, or the highest."""
    lowest, highest = problem.returns.min(), problem.returns.max()
    inside = np.clip(value, lowest, highest)
    return Margin(share * (inside - lowest), share * (highest - inside))


def with_model_error(mean: BootstrapMean, fold_values: Array, rng: np.random.Generator) -> BootstrapMean:
    """The bootstrap does not refit the models. Each lacks one fold, so their values are a jackknife."""
    degrees = len(fold_values) - 1
    error = fold_values.std() * np.sqrt(degrees)
    return mean._replace(resampled=mean.resampled + error * rng.standard_t(degrees, RESAMPLES))
