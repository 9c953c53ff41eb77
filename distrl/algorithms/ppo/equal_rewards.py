"""Tells when rewards no longer favour any action, so that standardised advantages would be pure noise."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.specs import Array, Arrays

_BATCHES = 3  # after a rare reward, the critic still has something to teach for a while
_STEADY_BATCHES = 8  # in a row that pay a reward, after which a policy has learned to earn it


class EqualRewards:
    def __init__(self, weights: Mapping[str, float]) -> None:
        """`weights` are by reward column."""
        self._weights = weights
        self._batches = _BATCHES  # in a row in which all steps were paid alike
        self._recent: deque[Array] = deque(maxlen=_STEADY_BATCHES)  # the batches' highest rewards
        # The highest reward that was ever paid, and the highest that was paid steadily.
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
        has_fixed_length = len(lengths) == ends >= max(envs, 2) and lengths.min() == lengths.max()
        # An end decides how often a reward is paid, which matters unless that is zero.
        ends_matter = ends and rewards.any() and not has_fixed_length
        if ends_matter or any(one.min() < one.max() for one in columns):
            self._batches = 0
            return False
        # Under a cost for each step the task is to reach an end, and the critic's error leads to new states.
        wants_an_end = rewards.sum(dtype=float) < 0 and not has_fixed_length
        has_lost_a_reward = (self._highest > rewards).any()
        if (wants_an_end or has_lost_a_reward) and not (self._steady > rewards).any():
            return False  # if it were held, it might never find what is better
        self._batches = self._batches + 1 if is_as_before else 1
        return self._batches >= _BATCHES or bool(has_fixed_length and lengths[0] <= steps)

    def state(self) -> Arrays:
        return {"highest": self._highest, "steady": self._steady}

    def load(self, state: Arrays) -> None:
        if state:
            self._highest, self._steady = (state[name].reshape(len(self._weights)) for name in self.state())
