"""PPO's loss, as pure functions. `PPOLearning._loss` averages the terms [row] over a minibatch."""

import torch
from torch import Tensor


def total_loss(
    policy: Tensor, value: Tensor, entropy: Tensor, value_weight: float, entropy_weight: Tensor
) -> Tensor:
    """-L_CLIP + c1 L_VF - c2 S, from the means of the terms (Schulman et al. 2017, equation 9)."""
    return policy + value_weight * value - entropy_weight * entropy


def policy_loss(ratio: Tensor, advantage: Tensor, clip_range: Tensor) -> Tensor:
    """-min(r A, clip(r, 1 - eps, 1 + eps) A) (Schulman et al. 2017, equation 7).

    For either sign of A the clipped term only ever binds at A + eps |A|, which takes fewer kernels.
    """
    unclipped = ratio * advantage
    bound = advantage + clip_range * advantage.abs()
    return -torch.where(unclipped < bound, unclipped, bound)


def value_loss(value: Tensor, target: Tensor, old_value: Tensor, clip_range: float | None) -> Tensor:
    """(V - target)^2. With a clip range, the larger of that and the error of V clipped near `old_value`."""
    error = (value - target).square()
    if clip_range is not None:
        clipped = old_value + (value - old_value).clamp(-clip_range, clip_range)
        error = torch.maximum(error, (clipped - target).square())
    return error


def kl_estimate(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """r - 1 - log r with r = new / old: over samples of old, its mean is KL(old || new). Never negative."""
    return ratio - 1 - log_ratio
