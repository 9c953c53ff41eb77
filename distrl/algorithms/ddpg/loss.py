"""The formulas of DDPG, TD3 and SAC, as pure functions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from distrl.algorithms.ddpg.acting import LEAST_LOG_STD, MOST_LOG_STD

_SATURATED = 3.0  # tanh(3) is 0.995


def squashed_sample(output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """For means and log-deviations [batch, 2 * action]: tanh(mean + std * noise), and its log-density."""
    mean, log_std = output.chunk(2, 1)
    log_std = log_std.clamp(LEAST_LOG_STD, MOST_LOG_STD)
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # log(1 - tanh^2), without overflow
    return raw.tanh(), (-0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - log_slope).sum(1)


def smoothed(action: Tensor, noise: Tensor, scale: float, clip: float) -> Tensor:
    """TD3's target action."""
    return (action + (scale * noise).clamp(-clip, clip)).clamp(-1, 1)


def most_pessimistic(values: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Of each row, the values [batch, signal] of the critic whose weighted sum is lowest."""
    lowest = values[0]
    for other in values[1:]:
        lowest = torch.where(((other - lowest) * weights).sum(1, keepdim=True) < 0, other, lowest)
    return lowest


def saturation(output: Tensor) -> Tensor:
    """Far out on tanh no gradient is left, and a policy that strays there would stay."""
    return torch.relu(output.abs() - _SATURATED).square().mean()
