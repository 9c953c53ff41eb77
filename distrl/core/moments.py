"""A running mean and variance."""

import numpy as np

from distrl.core.specs import Array, Arrays

VARIANCE_FLOOR = 1e-8


class Moments:
    """Exact moments of all samples seen, however they were cut into batches (Chan's pairwise update)."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count = 0
        self.mean: Array = np.zeros(shape)
        self.variance: Array = np.ones(shape)

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.variance + VARIANCE_FLOOR))

    def add(self, samples: Array) -> None:
        """samples: [sample, *shape]"""
        if not len(samples):
            return
        # With samples along the last axis numpy sums whole rows, several times faster for narrow data.
        columns = np.array(np.moveaxis(samples, 0, -1), np.float64, order="C")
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
        self.mean = np.array(state["mean"])
        self.variance = np.array(state["variance"])
