"""A running mean and variance."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from distrl.core.parameters import with_shape
from distrl.core.ranks import ALONE, Ranks
from distrl.core.specs import Array, Arrays

VARIANCE_FLOOR = 1e-26  # far below values of the size 1e-9, and above the rounding of a float64 near 1

_MAX_DEVIATIONS = 10.0  # standard deviations
_COMMON_SHARE = 0.04  # a value that is rarer lies 5 deviations out even in the exact moments
_RECENT_SAMPLES = 2048


class Samples(Protocol):
    """A copy of samples [feature, sample], on the host or on a device. Results are float64 on the host."""

    def __len__(self) -> int:
        """The number of samples."""

    def moments(self) -> Array:
        """[2, feature] the mean and the variance."""

    def extremes(self) -> Array:
        """[2, feature] the lowest and the highest value."""

    def median(self) -> Array: ...

    def distances(self, features: Array, centre: Array, limit: Array, quantile: float) -> Array:
        """[2, chosen feature] the share that is beyond `limit` from `centre`, and the distances' quantile."""

    def clip(self, features: Array, low: Array, high: Array) -> None: ...


class HostSamples:
    def __init__(self, samples: Array) -> None:
        # With samples along the last axis numpy sums whole rows, several times faster for narrow data.
        self._rows = np.array(samples.reshape(len(samples), -1).T, np.float64, order="C")

    def __len__(self) -> int:
        return int(self._rows.shape[1])

    def moments(self) -> Array:
        return np.array([self._rows.mean(1), self._rows.var(1)])

    def extremes(self) -> Array:
        return np.array([self._rows.min(1), self._rows.max(1)])

    def median(self) -> Array:
        return np.asarray(np.median(self._rows, axis=1))

    def distances(self, features: Array, centre: Array, limit: Array, quantile: float) -> Array:
        distance = np.abs(self._rows[features] - centre[:, None])
        share = (distance > limit[:, None]).mean(1)
        return np.array([share, np.quantile(distance, quantile, axis=1, method="lower")])

    def clip(self, features: Array, low: Array, high: Array) -> None:
        self._rows[features] = self._rows[features].clip(low[:, None], high[:, None])


class PooledSamples:
    """The `Samples` of all learner ranks, which must make the same calls. Only their statistics travel.

    The median and the quantile are estimated from those of the ranks. They serve only to find outliers.
    """

    def __init__(self, own: Samples | None, ranks: Ranks) -> None:
        self._own, self._ranks = own, ranks
        self._counts = np.array([count for (count,) in ranks.gather_ints(len(own or ())) if count], int)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def moments(self) -> Array:
        means, variances = self._of_each_rank(lambda own: own.moments())
        mean = means[0] + self._mean(means - means[0])  # exact for a feature that is constant
        return np.array([mean, self._mean(variances + (means - mean) ** 2)])

    def extremes(self) -> Array:
        lowest, highest = self._of_each_rank(lambda own: own.extremes())
        return np.array([lowest.min(0), highest.max(0)])

    def median(self) -> Array:
        return np.asarray(np.median(self._of_each_rank(lambda own: own.median()[None])[0], axis=0))

    def distances(self, features: Array, centre: Array, limit: Array, quantile: float) -> Array:
        shares, quantiles = self._of_each_rank(lambda own: own.distances(features, centre, limit, quantile))
        return np.array([self._mean(shares), quantiles.max(0)])

    def clip(self, features: Array, low: Array, high: Array) -> None:
        if self._own:
            self._own.clip(features, low, high)

    def _of_each_rank(self, compute: Callable[[Samples], Array]) -> Array:
        """[statistic, rank that has samples, feature]"""
        found = self._ranks.gather({"found": compute(self._own)} if self._own else {})
        return np.stack([one["found"] for one in found if one], 1)

    def _mean(self, by_rank: Array) -> Array:
        return np.asarray(np.average(by_rank, 0, self._counts))


class Moments:
    """Exact moments of all samples seen, however they were cut into batches (Chan's pairwise update)."""

    def __init__(self, shape: tuple[int, ...] = (), ranks: Ranks = ALONE) -> None:
        self.ranks = ranks  # `add` takes the samples of all of them, so they must call it together
        self.count = 0
        # These take no memory yet, since the shape may come from a file whose arrays do not have it.
        self.mean: Array = np.broadcast_to(0.0, shape)
        self.variance: Array = np.broadcast_to(1.0, shape)

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.variance + VARIANCE_FLOOR))

    def add(self, samples: Array | Samples) -> None:
        """An array is [sample, *shape]."""
        own = samples if len(samples) else None
        if isinstance(own, np.ndarray):
            self.mean = np.broadcast_to(self.mean, own.shape[1:])
            own = HostSamples(own)
        if pooled := own if self.ranks.size == 1 else PooledSamples(own, self.ranks):
            self._add(pooled)

    def _add(self, samples: Samples) -> None:
        self._clip_outliers(samples)
        mean, variance = samples.moments().reshape(2, *self.mean.shape)
        self.count += len(samples)
        share, shift = len(samples) / self.count, mean - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * variance

    def state(self) -> Arrays:
        return {
            "count": np.array(self.count),
            "mean": np.array(self.mean),
            "variance": np.array(self.variance),
        }

    def load(self, state: Arrays) -> None:
        self.count = int(state["count"])
        self.mean, self.variance = (
            np.array(with_shape(state, name, self.mean.shape)) for name in ("mean", "variance")
        )
        if self.count < 0 or (self.variance < 0).any():
            raise ValueError("a count or a variance is negative")

    def _clip_outliers(self, samples: Samples) -> None:
        """A subclass may change the samples before they are counted."""


class RobustMoments(Moments):
    """Moments that resist outliers: a rare value is clipped to 10 standard deviations from the mean.

    Distant values count in full if they have recently been common, since the data has then changed. For a
    feature that is otherwise constant, they count in full from their second occurrence.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__(shape)
        self._far_share: Array = np.zeros(())  # by feature, of the recent samples
        self._farthest: Array = np.zeros(())

    def _clip_outliers(self, samples: Samples) -> None:
        centre = self.mean.ravel() if self.count else samples.median()
        limit = _MAX_DEVIATIONS * self.std.ravel() if self.count else np.zeros(len(centre))
        farthest = np.abs(samples.extremes() - centre).max(0)
        weight = min(1.0, len(samples) / min(self.count + len(samples), _RECENT_SAMPLES))
        self._far_share = self._far_share * np.full(len(centre), 1 - weight)
        is_constant = self.variance.ravel() < _MAX_DEVIATIONS**2 * VARIANCE_FLOOR
        limit = np.maximum(limit, _MAX_DEVIATIONS * np.minimum(farthest, self._farthest) * is_constant)
        self._farthest = np.maximum(farthest, self._farthest)
        if not len(far := np.flatnonzero(farthest > limit)):
            return
        centre, limit = centre[far], limit[far]
        share, usual = samples.distances(far, centre, limit, 1 - _COMMON_SHARE)
        self._far_share[far] += weight * share
        limit = np.maximum(limit, _MAX_DEVIATIONS * usual * (self._far_share[far] > _COMMON_SHARE))
        samples.clip(far, centre - limit, centre + limit)
