"""AlphaZero's loss (Silver et al. 2018)."""

from typing import NamedTuple

from torch import Tensor


class AlphaZeroLosses(NamedTuple):
    total: Tensor
    policy: Tensor
    value: Tensor
    entropy: Tensor  # only reported


def alphazero_losses(
    logits: Tensor, v: Tensor, pi: Tensor, z: Tensor, value_weight: float
) -> AlphaZeroLosses:
    """The batch's mean of -pi . log p + value_weight (z - v)^2, with p = softmax(logits).

    `logits` and the search's policy `pi` are [batch, action]. The value `v` and the outcome `z` are [batch].
    Illegal actions stay in the softmax, so the network learns to avoid them even when it gets no mask.
    """
    log_p = logits.log_softmax(1)
    policy, value = -(pi * log_p).sum(1).mean(), (z - v).square().mean()
    entropy = -(log_p.exp() * log_p).sum(1).mean().detach()
    return AlphaZeroLosses(policy + value_weight * value, policy, value, entropy)
