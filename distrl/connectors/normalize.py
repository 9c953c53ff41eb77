"""The connector that scales observations to zero mean and unit variance."""

from typing import TYPE_CHECKING, cast

import numpy as np

from distrl.connectors.connector import Connector
from distrl.connectors.vectors import chosen_columns
from distrl.core.arrays import is_tensor
from distrl.core.interfaces import Tensors
from distrl.core.model_inputs import Scaling
from distrl.core.moments import RobustMoments
from distrl.core.settings import Positive
from distrl.core.specs import Array, Arrays, Columns

if TYPE_CHECKING:
    from torch import Tensor


class Normalize(Connector):
    """Scales a column by running statistics, which the learner updates and actors load."""

    def __init__(self, clip: Positive = 5.0, key: str = "obs") -> None:
        self._clip = clip
        self._key = key

    def setup(self, columns: Columns) -> Columns:
        numbers = {name: one for name, one in columns.items() if one.can_be_normalized}
        (self.column,) = chosen_columns("normalize", [self._key], numbers)
        self.moments = RobustMoments(shape := columns[self.column].shape)
        self._mean, self._scale = (np.broadcast_to(np.float32(one), shape) for one in (0, 1))
        return columns

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        scaled: Array = obs[self.column] - self._mean
        scaled *= self._scale
        # Two ufuncs in place cost less than one call of np.clip on an actor's small batch.
        np.minimum(scaled, self._clip, out=scaled)
        np.maximum(scaled, -self._clip, out=scaled)
        return obs | {self.column: scaled}

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        values = obs[self.column]
        scaled = (values - values.new_tensor(self._mean)) * values.new_tensor(self._scale)
        return obs | {self.column: scaled.clamp(-self._clip, self._clip)}

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.column, self._mean, self._scale, self._clip)

    def learn(self, obs: Arrays) -> None:
        if is_tensor(samples := obs[self.column]):
            from distrl.compute.moments import DeviceSamples  # actors do without torch

            self.moments.add(DeviceSamples(cast("Tensor", samples)))
        else:
            self.moments.add(samples)
        self._cache_float32()

    def state(self) -> Arrays:
        return self.moments.state()

    def load(self, state: Arrays) -> None:
        self.moments.load(state)
        self._cache_float32()

    def _cache_float32(self) -> None:
        self._mean = self.moments.mean.astype(np.float32)
        self._scale = (1.0 / self.moments.std).astype(np.float32)
