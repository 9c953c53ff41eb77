"""Generalised advantage estimation (Schulman et al. 2016), and a test for advantages that are pure noise."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distrl.core.fragment import Fragment
from distrl.core.specs import Array, Arrays

_EQUAL_BATCHES = 3  # of equal rewards before a freeze; the critic is still useful just after a rare reward
_STEADY_BATCHES = 8  # a policy that gets a reward in this many batches in a row has learned to earn it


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
    """Each step's next state [time, env], as an index into a batch's steps followed by its bootstraps."""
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
    """Computes generalised advantage estimates for a batch.

    An episode that hits its time limit bootstraps from its last observation. One that terminates does not.

    Args:
        batch: The batch that `Learning.update` received.
        values: `[time + 1, env]`, the critic's values of the batch's observations.
        final_values: `[episode]`, its values of the last observation of each episode that ended.
        gamma: The discount factor.
        gae_lambda: 0 gives one-step advantages, and 1 uses whole returns.
        column: The column of the batch that holds the rewards.
        episodic: If false, a termination bootstraps like a time limit.

    Returns:
        The advantages `[time, env]`, not standardised.
    """
    all_values = np.concatenate([np.ravel(values), final_values], dtype=values.dtype)
    next_values = all_values[following_rows(batch.done)]
    if episodic:
        next_values[batch["terminated"]] = 0.0
    reward, own, following, done = map(torch.tensor, (batch[column], values[:-1], next_values, batch.done))
    return generalized_advantages(reward, own, following, done, gamma, gae_lambda).numpy()


class EqualRewards:
    """Detects when rewards favour no action. Standardising would then amplify noise, so PPO freezes."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        """`weights` maps each reward column to its signal's weight."""
        self._weights = weights
        self._batches = _EQUAL_BATCHES  # consecutive batches in which all rewards were equal
        self._recent: deque[Array] = deque(maxlen=_STEADY_BATCHES)  # the batches' highest rewards
        # The highest reward ever seen, and the highest that came in `_STEADY_BATCHES` batches in a row.
        self._highest = self._steady = np.full(len(weights), np.finfo(np.float32).min)

    def add(self, batch: Fragment) -> bool:
        """Whether this batch, with those just before it, says nothing about which actions are better."""
        columns = [batch[name][batch["valid"]] * weight for name, weight in self._weights.items()]
        rewards = np.array([one.max() for one in columns], np.float32)
        is_as_before = not self._recent or (self._recent[-1] == rewards).all()
        self._recent.append(rewards)
        self._highest = np.maximum(self._highest, rewards)
        if len(self._recent) == _STEADY_BATCHES:
            self._steady = np.maximum(self._steady, np.min(self._recent, 0))
        (steps, envs), lengths = batch["valid"].shape, batch["episode_length"]
        ends = np.count_nonzero(batch["terminated"])
        has_fixed_length = len(lengths) == ends >= max(envs, 2) and 0 < lengths.min() == lengths.max()
        # An episode's length decides how many rewards it gets, which matters unless they are zero.
        ends_matter = ends and rewards.any() and not has_fixed_length
        if ends_matter or any(one.min() < one.max() for one in columns):
            self._batches = 0
            return False
        # Under a cost for each step the task is to reach an end, and the critic's error leads to new states.
        wants_an_end = rewards.sum(dtype=float) < 0 and not has_fixed_length
        has_lost_a_reward = (self._highest > rewards).any()
        if (wants_an_end or has_lost_a_reward) and not (self._steady > rewards).any():
            return False  # a frozen policy might never find the better outcome
        self._batches = self._batches + 1 if is_as_before else 1
        return self._batches >= _EQUAL_BATCHES or bool(has_fixed_length and lengths[0] <= steps)

    def state(self) -> Arrays:
        return {"highest": self._highest, "steady": self._steady}

    def load(self, state: Arrays) -> None:
        if state:
            self._highest, self._steady = (state[name].reshape(len(self._weights)) for name in self.state())
