"""PPO's loss, as pure functions. `PPOLearning._loss` averages the terms [row] over a minibatch."""

import numpy as np
import torch
from torch import Tensor

from distrl.core.action_values import centre_and_radius
from distrl.core.spaces import ActionLayout
from distrl.core.specs import Array

_MAX_LOG_RATIO = 20.0
_INNER_SHARE = 0.7  # of an action's range. Beyond it, a large part of a mean's samples is clipped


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


def reference_loss(ratio: Tensor, log_prob: Tensor, reference_log_prob: Tensor) -> Tensor:
    """r (log p - log p_ref - 1) + 1 with r = p / old: over samples of old, its mean is KL(p || p_ref).

    The constants cancel in the mean, and make each sample's gradient zero where the two policies agree.
    """
    return ratio * ((log_prob - reference_log_prob).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO) - 1) + 1


def inner_bounds(actions: ActionLayout, is_rescaled: bool) -> Array:
    """The lowest and highest means [2, value] that `bounds_loss` leaves alone, in the policy's units."""
    bounds = np.array([actions.low, actions.high])
    centre, radius = centre_and_radius(*bounds)
    inner = _INNER_SHARE * (bounds - centre)
    return np.asarray(inner / radius if is_rescaled else inner + centre, np.float32)


def bounds_loss(mean: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The squared distance of the actions' means [row, value] from `low` to `high` [value]."""
    return (torch.relu(mean - high) + torch.relu(low - mean)).square().sum(1)


def kl_estimate(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """r - 1 - log r with r = new / old: over samples of old, its mean is KL(old || new). Never negative."""
    return ratio - 1 - log_ratio
