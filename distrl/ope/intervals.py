"""Intervals that hold the true value at least 95 times in 100.

Resampling alone falls short of that, since it knows only the episodes that were logged. So an interval leaves
out less than 5% of the resamples, and has a margin for rare outcomes, as Bernstein's inequality does.
"""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.ope.diagnostics import Support
from distrl.ope.estimators import Bootstrap, Mean
from distrl.ope.models.problem import Problem, Scores, TableReach

_TAIL = 0.015
_UNSEEN = 3.0  # an outcome that is expected this often is missing from 1 sample in 20


class Margin(NamedTuple):
    below: float = 0.0
    above: float = 0.0


def interval(mean: Mean, margin: Margin, studentizing: Bootstrap | None = None) -> list[float]:
    """The percentile interval, widened to hold the studentised one, and then by the margin."""
    samples = [mean.resampled, *([studentizing.studentized(mean.episodes)] if studentizing else [])]
    low, high = np.quantile(samples, [_TAIL, 1 - _TAIL], axis=1)
    return [float(low.min() - margin.below), float(high.max() + margin.above)]


def weights_margin(problem: Problem, value: float, support: Support) -> Margin:
    """The episodes that the logs happen to lack weigh at least as much as the heaviest that they have."""
    effective = support.diagnostics.effective_sample_size or 1.0
    return _margin(problem, value, max(_UNSEEN / effective, support.largest_share) + support.lost_episodes)


def table_margin(problem: Problem, value: float, table: TableReach) -> Margin:
    below, above = _margin(problem, value, _UNSEEN * table.step_share + table.lost)
    return Margin(below + max(table.late_value, 0), above + max(-table.late_value, 0))


def _margin(problem: Problem, value: float, share: float) -> Margin:
    """How far the value would move if that share of its episodes had the lowest return, or the highest."""
    least, most = problem.returns.min(), problem.returns.max()
    inside = np.clip(value, least, most)
    return Margin(share * (inside - least), share * (most - inside))


def with_fitting_error(mean: Mean, scores: Scores, rng: np.random.Generator) -> Mean:
    """Resampling leaves the models as they are. Each lacks one fold, so together they are a jackknife."""
    values: Array = scores.fold_values
    if (folds := len(values)) < 2:
        return mean
    error = values.std() * np.sqrt(folds - 1)
    return mean._replace(resampled=mean.resampled + error * rng.standard_t(folds - 1, len(mean.resampled)))
