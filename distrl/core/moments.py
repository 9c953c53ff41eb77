"""A running mean and variance."""

import numpy as np

from distrl.core.parameters import with_shape
from distrl.core.specs import Array, Arrays

VARIANCE_FLOOR = 1e-26  # far below values of the size 1e-9, and above the rounding of a float64 near 1

_MAX_DEVIATIONS = 10.0  # standard deviations
_COMMON_SHARE = 0.04  # a value that is rarer lies 5 deviations out even in the exact moments
_RECENT_SAMPLES = 2048


class Moments:
    """Exact moments of all samples seen, however they were cut into batches (Chan's pairwise update)."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        # These take no memory yet, since the shape may come from a file whose arrays do not have it.
        self.mean: Array = np.broadcast_to(0.0, shape)
        self.variance: Array = np.broadcast_to(1.0, shape)

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.variance + VARIANCE_FLOOR))

    def add(self, samples: Array) -> None:
        """samples: [sample, *shape]"""
        if not len(samples):
            return
        # With samples along the last axis numpy sums whole rows, several times faster for narrow data.
        columns = np.array(np.moveaxis(samples, 0, -1), np.float64, order="C")
        self._clip_outliers(columns)
        self.count += len(samples)
        share = len(samples) / self.count
        shift = columns.mean(-1) - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * columns.var(-1)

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

    def _clip_outliers(self, columns: Array) -> None:
        """A subclass may change `columns` [*shape, sample] in place before they are counted."""


class RobustMoments(Moments):
    """Moments that resist outliers: a rare value is clipped to 10 standard deviations from the mean.

    Distant values count in full if they have recently been common, since the data has then changed. For a
    feature that is otherwise constant, they count in full from their second occurrence.
    """

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__(shape)
        self._far_share: Array = np.zeros(())  # by feature, of the recent samples
        self._farthest: Array = np.zeros(())

    def _clip_outliers(self, columns: Array) -> None:
        samples = columns.shape[-1]
        rows = columns.reshape(-1, samples)
        centre = self.mean.ravel() if self.count else np.median(rows, axis=1)
        limit = _MAX_DEVIATIONS * self.std.ravel() if self.count else np.zeros(len(rows))
        farthest = np.maximum(rows.max(1) - centre, centre - rows.min(1))
        weight = min(1.0, samples / min(self.count + samples, _RECENT_SAMPLES))
        self._far_share = self._far_share * np.full(len(rows), 1 - weight)
        is_constant = self.variance.ravel() < _MAX_DEVIATIONS**2 * VARIANCE_FLOOR
        limit = np.maximum(limit, _MAX_DEVIATIONS * np.minimum(farthest, self._farthest) * is_constant)
        self._farthest = np.maximum(farthest, self._farthest)
        if not (far := farthest > limit).any():
            return
        centre, limit = centre[far, None], limit[far, None]
        distance = np.abs(rows[far] - centre)
        self._far_share[far] += weight * (distance > limit).mean(1)
        usual = np.quantile(distance, 1 - _COMMON_SHARE, axis=1, method="lower", keepdims=True)
        limit = np.maximum(limit, _MAX_DEVIATIONS * usual * (self._far_share[far, None] > _COMMON_SHARE))
        rows[far] = rows[far].clip(centre - limit, centre + limit)
