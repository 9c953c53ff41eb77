"""Tells when rewards no longer favour any action, so that standardised advantages would be pure noise."""

from collections.abc import Mapping

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.specs import Arrays

_BATCHES = 3  # after a rare reward, the critic still has something to teach for a while
_STEADY_BATCHES = 8  # in a row with unequal rewards, after which a policy has learned something to hold
_STORED = ("_lowest", "_highest", "_has_learned")


class EqualRewards:
    def __init__(self, weights: Mapping[str, float]) -> None:
        """`weights` are by reward column."""
        self._weights = weights
        self._rewards: list[float] | None = None
        self._batches = _BATCHES  # in a row in which all steps were paid alike
        self._unequal_batches, self._has_learned = 0, np.array(False)
        limits = np.finfo(np.float32)
        self._lowest, self._highest = np.full(len(weights), limits.max), np.full(len(weights), limits.min)

    def add(self, batch: Fragment) -> bool:
        """Whether this batch, with those just before it, says nothing about which actions are better."""
        columns = [batch[name][batch["valid"]] for name in self._weights]
        before, self._rewards = self._rewards, [float(one[0]) for one in columns]
        self._lowest = np.minimum(self._lowest, [one.min() for one in columns])
        self._highest = np.maximum(self._highest, [one.max() for one in columns])
        (steps, envs), lengths = batch["valid"].shape, batch["episode_length"]
        ends = np.count_nonzero(batch["terminated"])
        has_fixed_length = len(lengths) == ends >= max(envs, 2) and lengths.min() == lengths.max()
        # An end decides how often a reward is paid, which matters unless that is zero.
        ends_matter = ends and any(self._rewards) and not has_fixed_length
        if ends_matter or any(one.min() < one.max() for one in columns):
            self._batches, self._unequal_batches = 0, self._unequal_batches + 1
            self._has_learned = self._has_learned | (self._unequal_batches >= _STEADY_BATCHES)
            return False
        self._unequal_batches = 0
        if not self._has_learned and (self._highest > self._rewards).any():
            return False  # it has lost a rare reward, and if it were held it might never find that again
        if self._pays_one_cost and not has_fixed_length:
            return False  # no policy does worse, and the critic's error leads to states that it has not seen
        self._batches = self._batches + 1 if before in (None, self._rewards) else 1
        return self._batches >= _BATCHES or bool(has_fixed_length and lengths[0] <= steps)

    def state(self) -> Arrays:
        return {name.lstrip("_"): np.array(getattr(self, name)) for name in _STORED}

    def load(self, state: Arrays) -> None:
        for name in _STORED if state else ():
            setattr(self, name, state[name.lstrip("_")].reshape(getattr(self, name).shape))

    @property
    def _pays_one_cost(self) -> bool:
        """Whether every step so far has cost the same, so that the task is to reach an end."""
        return bool((self._lowest == self._highest).all() and self._highest @ [*self._weights.values()] < 0)
