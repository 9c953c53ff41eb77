"""Generalised advantage estimation (Schulman et al. 2016)."""

import numpy as np
import torch
from torch import Tensor

from distrl.core.fragment import Fragment
from distrl.core.specs import Array


def generalized_advantages(
    reward: Tensor, values: Tensor, next_values: Tensor, done: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """A_t = delta_t + gamma lambda A_{t+1} within an episode, with delta_t = r_t + gamma V_{t+1} - V_t.

    All are [time, env]. Each round doubles the steps that a sum covers, so 128 steps take 7 rounds.
    """
    advantage = reward + gamma * next_values - values
    carry = (~done).to(advantage.dtype) * (gamma * gae_lambda)
    for reach in (2**power for power in range((len(reward) - 1).bit_length())):
        advantage[:-reach] += carry[:-reach] * advantage[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
    return advantage


def following_rows(done: Array) -> Array:
    """For each step [time, env], the row of what it led to, among a batch's steps and then its bootstraps."""
    rows: Array = np.arange(done.size).reshape(done.shape) + done.shape[1]
    rows[done] = done.size + done.shape[1] + np.arange(np.count_nonzero(done))
    return rows


def advantages(
    batch: Fragment,
    values: Array,
    final_values: Array,
    gamma: float,
    gae_lambda: float,
    column: str = "reward",
    episodic: bool = True,
) -> Array:
    """The same [time, env] for arrays, as an algorithm outside the package has them.

    values [time + 1, env] belong to the batch's `obs`, final_values [episode] to its `final_obs`.
    A time limit bootstraps from the episode's last observation; a termination does not, if `episodic`.
    """
    next_values = np.concatenate([np.ravel(values), final_values], dtype=values.dtype)[
        following_rows(batch.done)
    ]
    if episodic:
        next_values[batch["terminated"]] = 0.0
    reward, own, following, done = map(torch.tensor, (batch[column], values[:-1], next_values, batch.done))
    return generalized_advantages(reward, own, following, done, gamma, gae_lambda).numpy()
