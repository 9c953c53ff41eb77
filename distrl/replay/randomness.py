"""Random numbers that depend only on a seed and on an update's number.

torch's generators give other numbers on each kind of device, and for each size of a request. These are the
same on all learner ranks, after resuming, and however many batches are drawn at once.
"""

import math

import numpy as np
import torch
from torch import Tensor

# SplitMix64 (Steele et al. 2014). torch has only signed integers, whose products wrap in the same way.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class CountedRandom:
    def __init__(self, seed: tuple[int, ...], device: torch.device) -> None:
        self._start, self._device = int(np.random.default_rng(seed).integers(2**62)), device

    def uniform(self, updates: range, count: int) -> Tensor:
        """float64 [update, count], from 0 up to 1."""
        return self._bits(updates, count, 53).double().mul_(2.0**-53)

    def normal(self, updates: range, count: int) -> Tensor:
        """float32 [update, count], by the Box-Muller transform of two numbers of 24 bits."""
        bits = self._bits(updates, count, 48)
        radius = (bits >> 24).add_(1).float().mul_(2.0**-24).log_().mul_(-2).sqrt_()
        return radius.mul_(bits.bitwise_and_(2**24 - 1).float().mul_(math.tau * 2.0**-24).cos_())

    def _bits(self, updates: range, count: int, bits: int) -> Tensor:
        """The highest bits, which the generator's last step would leave nearly as they are."""
        mixed = torch.arange(updates.start * count, updates.stop * count, device=self._device)
        mixed.mul_(_INCREMENT).add_(self._start)
        for shift, factor in _ROUNDS:
            mixed.bitwise_xor_(_shifted(mixed, shift)).mul_(factor)
        return _shifted(mixed, 64 - bits).view(len(updates), count)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """To the right, as if unsigned."""
    return (values >> bits).bitwise_and_((1 << 64 - bits) - 1)
