"""A running mean and variance on a device."""

import numpy as np
import torch
from torch import Tensor

from distrl.core.moments import VARIANCE_FLOOR
from distrl.core.specs import Arrays

_RESOLUTION = 1e-6  # of float32 rewards: a smaller spread around a mean is rounding


def masked_moments(samples: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """samples [..., sample], valid [sample] -> the mean and variance [..., 1] of the valid ones."""
    count = valid.sum()
    mean = (samples * valid).sum(-1, keepdim=True) / count
    return mean, ((samples - mean) * valid).square().sum(-1, keepdim=True) / count


class DeviceMoments:
    """`Moments` of `size` values, with the same stored state. Its tensors are [value, 1]."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._count = 0
        dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64
        self.mean = torch.zeros(size, 1, dtype=dtype, device=device)
        self._variance = torch.ones_like(self.mean)

    @property
    def std(self) -> Tensor:
        return (self._variance + (_RESOLUTION * self.mean).square() + VARIANCE_FLOOR).sqrt()

    def add(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """The moments of `count` more samples."""
        self._count += count
        share, shift = count / self._count, mean - self.mean
        self.mean = self.mean + share * shift
        self._variance = (1 - share) * (self._variance + share * shift.square()) + share * variance

    def rescale(self, index: int, factor: float) -> None:
        """As if all samples of that value had been `factor` times as large."""
        self.mean[index] *= factor
        self._variance[index] *= factor**2

    def state(self) -> Arrays:
        mean, variance = torch.cat([self.mean, self._variance], 1).t().cpu().double().contiguous().numpy()
        return {"count": np.array(self._count), "mean": mean, "variance": variance}

    def load(self, state: Arrays) -> None:
        self._count = int(state["count"])
        for tensor, name in ((self.mean, "mean"), (self._variance, "variance")):
            tensor.copy_(torch.tensor(state[name], dtype=tensor.dtype).view(tensor.shape))
