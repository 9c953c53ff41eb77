"""Random network distillation (Burda et al. 2018, arXiv 1810.12894): a reward for what is new."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from distrl.connectors.connector import Connector
from distrl.core.moments import RobustMoments
from distrl.core.parameters import prefixed, section, shaped
from distrl.core.settings import Count, Positive
from distrl.core.specs import Array, Arrays

if TYPE_CHECKING:
    from distrl.connectors.novelty import Novelty

_IMAGE_SIDE = 21
_TYPICAL_REWARD = 0.01  # at a discount of 0.99, a return near 1


class RandomNetworkDistillation(Connector):
    """Adds the signal `rnd`: how badly a trained network predicts a random one on the next observation."""

    signals: ClassVar[Mapping[str, Mapping[str, Any]]] = {"rnd": {"episodic": False}}

    def __init__(
        self, hidden: Annotated[Count, Field(le=4096)] = 128, learning_rate: Positive = 1e-3
    ) -> None:
        self._hidden = hidden
        self._learning_rate = learning_rate
        self._inputs, self._errors = RobustMoments(), RobustMoments()
        self._novelty: Novelty | None = None

    def reward(self, steps: Arrays) -> Arrays:
        pieces = [_features(value) for name, value in sorted(steps.items()) if name.startswith("next_")]
        features = np.concatenate(pieces, axis=1)
        self._inputs.add(features)
        whitened = ((features - self._inputs.mean) / self._inputs.std).clip(-5, 5).astype(np.float32)
        errors = self._networks(features.shape[1]).measure_and_learn(whitened)
        self._errors.add(errors)
        return {"reward/rnd": _TYPICAL_REWARD * errors / math.hypot(self._errors.mean, self._errors.std)}

    def state(self) -> Arrays:
        if self._novelty is None:
            return {}
        moments = prefixed("inputs", self._inputs.state()) | prefixed("errors", self._errors.state())
        return moments | prefixed("networks", self._novelty.state())

    def load(self, state: Arrays) -> None:
        inputs = len(state["inputs/mean"])
        shaped(
            state, "networks/target.0.weight", (self._hidden, inputs)
        )  # before networks of that size are made
        if self._inputs.mean.shape != (inputs,):
            self._inputs = RobustMoments((inputs,))
        self._inputs.load(section("inputs", state))
        self._errors.load(section("errors", state))
        self._networks(inputs).load(section("networks", state))

    def _networks(self, inputs: int) -> "Novelty":
        from distrl.connectors.novelty import Novelty  # actors do without torch

        self._novelty = self._novelty or Novelty(inputs, self._hidden, self._learning_rate, self.seed)
        return self._novelty


def _features(values: Array) -> Array:
    """[row, ...] -> [row, feature]. An image is averaged down to at most `_IMAGE_SIDE` pixels a side."""
    if values.ndim == 4:
        for axis in (1, 2):
            starts = np.arange(0, values.shape[axis], math.ceil(values.shape[axis] / _IMAGE_SIDE))
            values = np.add.reduceat(
                values, starts, axis, np.float32
            )  # whitening makes sums as good as means
    return values.reshape(len(values), -1).astype(np.float32)
