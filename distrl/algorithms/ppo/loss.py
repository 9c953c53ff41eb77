"""PPO's losses, as pure functions of tensors shaped [..., batch]. Each returns a term for every sample."""

import torch
from torch import Tensor


def policy_loss(ratio: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """-min(r A, clip(r, 1 - eps, 1 + eps) A) (Schulman et al. 2017, equation 7).

    For either sign of A the clipped term only ever binds at A + eps |A|, which takes fewer kernels.
    """
    unclipped = ratio * advantage
    bound = advantage + clip_range * advantage.abs()
    return -torch.where(unclipped < bound, unclipped, bound)


def squared_error(value: Tensor, target: Tensor, old_value: Tensor, clip_range: float | None) -> Tensor:
    """(V - target)^2. With a clip range, the worse of V and of V held near its old value."""
    error = (value - target).square()
    if clip_range is not None:
        held = old_value + (value - old_value).clamp(-clip_range, clip_range)
        error = torch.maximum(error, (held - target).square())
    return error


def kl_estimate(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """r - 1 - log r with r = new / old: over samples of old, its mean is KL(old || new). Never negative."""
    return ratio - 1 - log_ratio
