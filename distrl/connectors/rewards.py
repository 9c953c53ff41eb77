"""Connectors that change the rewards that are trained on. Reported returns are summed before them."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from distrl.connectors.connector import Connector
from distrl.core.errors import InputError
from distrl.core.moments import RobustMoments
from distrl.core.parameters import prefixed, section, with_shape
from distrl.core.settings import Count, Positive
from distrl.core.specs import Array, Arrays, signal_column

if TYPE_CHECKING:
    from distrl.connectors.rnd_networks import RNDNetworks

_IMAGE_SIDE = 21
_TYPICAL_REWARD = 0.01  # at a discount of 0.99, a return near 1


class ClipReward(Connector):
    """Clips a reward to [-limit, limit], or with no limit replaces it by its sign."""

    _reward_reads_observations = False

    def __init__(self, limit: Positive | None = None, signal: str = "env") -> None:
        self._limit = limit
        self._signal = signal

    def reward(self, steps: Arrays) -> Arrays:
        name = signal_column(self._signal)
        if name not in steps:
            raise InputError(
                f"The connector 'clip_reward' finds no signal '{self._signal}'. Name one of `rewards`, or "
                "list it after the connector that makes the signal."
            )
        reward = steps[name]
        return {name: np.sign(reward) if self._limit is None else reward.clip(-self._limit, self._limit)}


class RandomNetworkDistillation(Connector):
    """Adds the signal `rnd`, a reward for new observations (Burda et al. 2018, arXiv 1810.12894).

    It is the error of a trained network in predicting a random one, on the next observation.
    """

    signals: ClassVar[Mapping[str, Mapping[str, Any]]] = {"rnd": {"episodic": False}}

    def __init__(
        self, hidden: Annotated[Count, Field(le=4096)] = 128, learning_rate: Positive = 1e-3
    ) -> None:
        self._hidden = hidden
        self._learning_rate = learning_rate
        self._inputs, self._errors = RobustMoments(), RobustMoments()
        self._rnd: RNDNetworks | None = None

    def reward(self, steps: Arrays) -> Arrays:
        pieces = [_features(value) for name, value in sorted(steps.items()) if name.startswith("next_")]
        features = np.concatenate(pieces, axis=1)
        self._inputs.add(features)
        whitened = ((features - self._inputs.mean) / self._inputs.std).clip(-5, 5).astype(np.float32)
        errors = self._networks(features.shape[1]).measure_and_learn(whitened)
        self._errors.add(errors)
        return {"reward/rnd": _TYPICAL_REWARD * errors / math.hypot(self._errors.mean, self._errors.std)}

    def state(self) -> Arrays:
        if self._rnd is None:
            return {}
        moments = prefixed("inputs", self._inputs.state()) | prefixed("errors", self._errors.state())
        return moments | prefixed("networks", self._rnd.state())

    def load(self, state: Arrays) -> None:
        inputs = len(state["inputs/mean"])
        # Checks the size before networks of that size are made.
        with_shape(state, "networks/target.0.weight", (self._hidden, inputs))
        if self._inputs.mean.shape != (inputs,):
            self._inputs = RobustMoments((inputs,))
        self._inputs.load(section("inputs", state))
        self._errors.load(section("errors", state))
        self._networks(inputs).load(section("networks", state))

    def _networks(self, inputs: int) -> "RNDNetworks":
        from distrl.connectors.rnd_networks import RNDNetworks  # actors do without torch

        self._rnd = self._rnd or RNDNetworks(inputs, self._hidden, self._learning_rate, self.seed)
        return self._rnd


def _features(values: Array) -> Array:
    """[row, ...] -> [row, feature]. An image is averaged down to at most `_IMAGE_SIDE` pixels a side."""
    if values.ndim == 4:
        for axis in (1, 2):
            starts = np.arange(0, values.shape[axis], math.ceil(values.shape[axis] / _IMAGE_SIDE))
            values = np.add.reduceat(values, starts, axis, np.float32)  # sums do, as they are whitened
    return values.reshape(len(values), -1).astype(np.float32)
