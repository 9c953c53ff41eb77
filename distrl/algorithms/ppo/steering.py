"""A learning rate that follows the KL divergence, with the factors and bounds that rsl_rl uses."""

import numpy as np
import torch
from torch import Tensor

from distrl.core.specs import Arrays

_FACTOR, _TOLERANCE = 1.5, 2.0
_LOWEST, _HIGHEST = 1e-5, 1e-2


def steered_rate(rate: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """Lower if `kl` is above twice the desired value, and higher if it is below half of it."""
    higher = torch.where(kl < desired_kl / _TOLERANCE, rate * _FACTOR, rate)
    return torch.where(kl > desired_kl * _TOLERANCE, rate / _FACTOR, higher)


class SteeredRate:
    """Sets an optimiser's `learning_rate` before each gradient step, in operations that a graph can hold."""

    def __init__(self, learning_rate: Tensor, first: float, desired_kl: float) -> None:
        self.value = torch.full_like(learning_rate, first)
        self._learning_rate, self._desired_kl = learning_rate, desired_kl
        self._bounds = min(first, _LOWEST), max(first, _HIGHEST)
        self._is_steered = torch.ones_like(self.value, dtype=torch.bool)
        self._factor = torch.ones_like(self.value)

    def begin_update(self, is_steered: bool, is_zero: bool) -> None:
        """The KL of a frozen policy says nothing about the rate, which then stays as it is."""
        self._is_steered.fill_(is_steered)
        self._factor.fill_(is_steered or not is_zero)

    def adjust(self, kl: Tensor) -> None:
        steered = steered_rate(self.value, kl, self._desired_kl).clamp(*self._bounds)
        self.value.copy_(torch.where(self._is_steered, steered, self.value))
        self._learning_rate.copy_(self.value * self._factor)

    def state(self) -> Arrays:
        return {"steered_rate": np.array(self.value.item())}

    def load(self, state: Arrays) -> None:
        """A run that has just been given `desired_kl`, or another first rate, has none stored."""
        if "steered_rate" in state:
            self.value.fill_(float(state["steered_rate"]))
