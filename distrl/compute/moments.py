"""Means and variances on a device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from distrl.compute.device import supported_dtype
from distrl.compute.transfer import download
from distrl.core.arrays import take_rows
from distrl.core.moments import VARIANCE_FLOOR
from distrl.core.ranks import Ranks
from distrl.core.specs import Array, Arrays

_RESOLUTION = 1e-6  # of float32 rewards: a smaller spread around a mean is rounding


def masked_moments(samples: Tensor, valid: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """samples [..., sample], valid [sample] -> the mean and variance [..., 1] of all ranks' valid ones."""
    count = ranks.sum(valid.sum())
    mean = ranks.sum((samples * valid).sum(-1, keepdim=True)) / count
    return mean, ranks.sum(((samples - mean) * valid).square().sum(-1, keepdim=True)) / count


class DeviceMoments:
    """`Moments` of `size` values, with the same stored state. Its tensors are [value, 1]."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._count = 0
        self.mean = torch.zeros(size, 1, dtype=supported_dtype(torch.float64, device), device=device)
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
        return self.download()()

    def download(self) -> Callable[[], Arrays]:
        """Begins to copy the `state`, which the function waits for."""
        count, wait = np.array(self._count), download(torch.stack([self.mean, self._variance]))

        def state() -> Arrays:
            mean, variance = wait()[..., 0].astype(float)
            return {"count": count, "mean": mean, "variance": variance}

        return state

    def load(self, state: Arrays) -> None:
        self._count = int(state["count"])
        for tensor, name in ((self.mean, "mean"), (self._variance, "variance")):
            tensor.copy_(torch.tensor(state[name], dtype=tensor.dtype).view(tensor.shape))


class DeviceSamples:
    """`Samples` that stay on their device. Each method reads back at most two numbers for each feature."""

    def __init__(self, samples: Tensor) -> None:
        """samples: [sample, ...]"""
        dtype = supported_dtype(torch.float64, samples.device)
        rows = samples.reshape(len(samples), -1).t()
        self._rows = rows.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def __len__(self) -> int:
        return self._rows.shape[1]

    def moments(self) -> Array:
        mean = self._rows.mean(1)
        return _read(mean, (self._rows - mean[:, None]).square_().mean(1))

    def extremes(self) -> Array:
        return _read(self._rows.amin(1), self._rows.amax(1))

    def median(self) -> Array:
        middle = (self._rows.kthvalue(k + 1, 1).values for k in ((len(self) - 1) // 2, len(self) // 2))
        return np.asarray(_read(*middle).mean(0))

    def distances(self, features: Array, centre: Array, limit: Array, quantile: float) -> Array:
        centres, limits = self._columns(centre, limit)
        distance = (take_rows(self._rows, features) - centres).abs_()
        usual = distance.kthvalue(int(quantile * (len(self) - 1)) + 1, 1).values
        return _read((distance > limits).to(distance.dtype).mean(1), usual)

    def clip(self, features: Array, low: Array, high: Array) -> None:
        bounds = np.full((2, len(self._rows)), [[-np.inf], [np.inf]])
        bounds[:, features] = low, high
        self._rows.clamp_(*self._columns(*bounds))

    def _columns(self, *arrays: Array) -> Tensor:
        return torch.from_numpy(np.array(arrays)[..., None]).to(self._rows)


def _read(*rows: Tensor) -> Array:
    return torch.stack(rows).cpu().double().numpy()
