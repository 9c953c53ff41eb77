"""A policy's discounted return from another's episodes (Jiang and Li 2016; Thomas and Brunskill 2016).

With w[t] the product of the probability ratios up to step t, and d[t] = r[t] + gamma V[t + 1] - Q[t]:

    dm    V[0]
    is    sum of gamma^t w[t] r[t]
    dr    V[0] + sum of gamma^t w[t] d[t]

`wis` and `wdr` divide each w[t] by its mean over the episodes, in which one that has ended keeps its last.
Weights are kept as logarithms.
"""

from typing import Any, NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes

ESTIMATORS = ("dm", "is", "wis", "dr", "wdr")
NEED_MODEL = frozenset({"dm", "dr", "wdr"})
NEED_RATIOS = frozenset({"is", "wis", "dr", "wdr"})

RESAMPLES = 1000
LARGEST_LOG_WEIGHT = 300.0  # so that sums of weights stay finite
_MOST_GROUPS = 2000
_TIMES_AT_ONCE = 512
_NEGLIGIBLE_DISCOUNT = 1e-12
_LEAST_LOG_SHARE = -600.0  # keeps a weight from vanishing in a resample that lacks the largest


class Mean(NamedTuple):
    value: float
    resampled: Array  # [resample]
    episodes: Array  # [episode] terms whose mean is the value

    def plus(self, other: "Mean", times: float = 1) -> "Mean":
        pairs: zip[tuple[Any, Any]] = zip(self, other, strict=True)
        return Mean(*(own + times * added for own, added in pairs))


def log_weights(episodes: Episodes, log_ratio: Array) -> Array:
    """[step] running sums within each episode; minus infinity from an action that the target never takes."""
    is_zero = np.isneginf(log_ratio)
    # Bounded, since one enormous term would cost all later episodes their digits.
    bounded = np.where(is_zero, 0, log_ratio).clip(-1000, 1000)
    return np.where(_running_sums(episodes, is_zero) > 0, -np.inf, _running_sums(episodes, bounded))


def _running_sums(episodes: Episodes, values: Array) -> Array:
    sums = values.cumsum()
    within: Array = sums - (sums - values)[episodes.starts][episodes.episode]
    return within


def following(episodes: Episodes, values: Array) -> Array:
    """[step] the next step's value, and zero at an episode's end."""
    return np.where(episodes.is_last, 0, np.roll(values, -1))


class Bootstrap:
    """Means over episodes, each with the same resamples. Many episodes are resampled in random groups."""

    def __init__(self, episodes: Episodes, gamma: float, rng: np.random.Generator) -> None:
        self._episodes, self._discount = episodes, gamma**episodes.time
        self._groups = groups = min(episodes.count, _MOST_GROUPS)
        self._group = rng.permutation(episodes.count) % groups
        self._counts = np.array(
            [np.bincount(one, minlength=groups) for one in rng.integers(groups, size=(RESAMPLES, groups))],
            float,
        )
        self._sizes = self._counts @ np.bincount(self._group)

    def mean(self, values: Array) -> Mean:
        """Of values [episode]."""
        return Mean(
            float(values.mean()), self._counts @ np.bincount(self._group, values) / self._sizes, values
        )

    def discounted(self, terms: Array, log_weight: Array | float = 0.0) -> Mean:
        """Of each episode's sum of gamma^t w[t] terms[t]."""
        weighted = self._discount * np.exp(np.minimum(log_weight, LARGEST_LOG_WEIGHT)) * terms
        return self.mean(np.add.reduceat(weighted, self._episodes.starts))

    def studentized(self, values: Array) -> Array:
        """Resampled means of values [episode], each moved by its own error in the sample's deviations.

        Skewed weights make a low mean look precise. Efron's bootstrap-t allows for that, by stretching the
        interval towards the rare large values that the sample may lack.
        """
        mean, size = values.mean(), np.ptp(values) or 1.0
        centred = (values - mean) / size
        first, second = (self.mean(centred**power) for power in (1, 2))
        variance = second.resampled - first.resampled**2
        is_varied = variance > 1e-12 * second.value
        stretch = np.sqrt(second.value / np.where(is_varied, variance, np.inf))
        moved: Array = mean - size * first.resampled * stretch
        return moved

    def normalized(self, terms: Array, log_weight: Array, is_end: Array) -> Mean:
        """The same with self-normalised weights, which each resample normalises anew.

        An episode keeps its weight after a step that `is_end` [step], and after any other last step has none.
        """
        episodes, discounted = self._episodes, self._discount * terms
        (counted,) = (self._discount > _NEGLIGIBLE_DISCOUNT).nonzero()
        counted = counted[episodes.time[counted].argsort(kind="stable")]
        borders = np.flatnonzero(np.diff(episodes.time[counted] // _TIMES_AT_ONCE)) + 1
        ended = np.full(
            (self._groups, 1), -np.inf
        )  # the log of the weight that a group's ended episodes keep
        shares, resampled = np.zeros(episodes.steps), np.zeros(RESAMPLES)
        for rows in np.split(counted, borders):
            group, time = self._group[episodes.episode[rows]], episodes.time[rows] % _TIMES_AT_ONCE
            own, is_last = log_weight[rows], is_end[rows]
            running, ending = np.full((2, self._groups, time[-1] + 1), -np.inf)
            np.logaddexp.at(running, (group, time), own)
            np.logaddexp.at(ending, (group[is_last], time[is_last]), own[is_last])
            kept = np.logaddexp.accumulate(np.hstack([ended, ending]), axis=1)
            totals, ended = np.logaddexp(running, kept[:, :-1]), kept[:, -1:]
            weights = _share(totals, totals.max(0), _LEAST_LOG_SHARE)  # [group, time]
            scaled = _share(own, totals[group, time]) * weights[group, time]
            sums = np.zeros(weights.shape)
            np.add.at(sums, (group, time), scaled * discounted[rows])
            shares[rows] = _divided(scaled, weights.sum(0)[time])
            resampled += _divided(self._counts @ sums, self._counts @ weights).sum(1)
        each = np.add.reduceat(shares * discounted, episodes.starts) * episodes.count
        return Mean(float(each.mean()), resampled, each)


def _share(log_part: Array, log_whole: Array, least: float = -np.inf) -> Array:
    gap = log_part - np.where(np.isneginf(log_whole), 0, log_whole)
    return np.where(np.isneginf(log_part), 0, np.exp(np.maximum(gap, least)))


def _divided(sums: Array, weights: Array) -> Array:
    return np.where(weights > 0, sums / np.where(weights > 0, weights, 1), 0.0)
