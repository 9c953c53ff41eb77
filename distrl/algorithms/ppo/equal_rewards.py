"""Tells when rewards no longer favour any action, so that standardised advantages would be pure noise."""

from collections.abc import Sequence

import numpy as np

from distrl.core.fragment import Fragment

_BATCHES = 3  # after a rare reward, the critic still has something to teach for a while
_STEADY_BATCHES = 8  # in a row with unequal rewards, after which a policy has learned something to hold


class EqualRewards:
    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._rewards: list[float] | None = None
        self._batches = _BATCHES  # in a row in which all steps were paid alike
        self._unequal_batches, self._has_learned = 0, False
        self._highest = np.full(len(columns), -np.inf)

    def add(self, batch: Fragment) -> bool:
        """Whether this batch, with those just before it, says nothing about which actions are better."""
        columns = [batch[name][batch["valid"]] for name in self._columns]
        before, self._rewards = self._rewards, [float(one[0]) for one in columns]
        self._highest = np.maximum(self._highest, [one.max() for one in columns])
        (steps, envs), lengths = batch["valid"].shape, batch["episode_length"]
        ends = np.count_nonzero(batch["terminated"])
        has_fixed_length = len(lengths) == ends >= max(envs, 2) and lengths.min() == lengths.max()
        # An end decides how often a reward is paid, which matters unless that is zero.
        ends_matter = ends and any(self._rewards) and not has_fixed_length
        if ends_matter or any(one.min() < one.max() for one in columns):
            self._batches, self._unequal_batches = 0, self._unequal_batches + 1
            self._has_learned |= self._unequal_batches >= _STEADY_BATCHES
            return False
        self._unequal_batches = 0
        if not self._has_learned and (self._highest > self._rewards).any():
            return False  # it has lost a rare reward, and if it were held it might never find that again
        self._batches = self._batches + 1 if before in (None, self._rewards) else 1
        return self._batches >= _BATCHES or bool(has_fixed_length and lengths[0] <= steps)
