"""Tells the time limit, which ends an episode, from an earlier truncation, which only hides its rest.

The episodes that go on stand in for those that are cut short at the same step (Kaplan and Meier 1958). That
is right if being cut does not depend on the state, which `depend_on` tests.
"""

from collections.abc import Callable

import numpy as np

from distrl.core.specs import Array
from distrl.offline.episodes import Episodes

_MOST_PAIRS = 1000
_FALSE_ALARMS = 0.01


class Truncations:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes, time = episodes, episodes.time
        self.limit = time_limit(episodes)
        # [step] the last of an episode that was truncated before the limit
        self.is_early: Array = episodes.is_last & episodes.is_cut[episodes.episode] & (time + 1 != self.limit)
        cut, going_on = (np.bincount(time, one) for one in (self.is_early, ~episodes.is_last))
        kept = 1 - cut / np.maximum(cut + going_on, 1)
        self.kept: Array = kept[time]  # [step] the chance that the log shows the next step, if there is one
        # [step] for how many episodes this one stands by now
        self.log_weight: Array = (np.log(kept) - np.log(kept).cumsum())[time]

    def depend_on(self, describe: Callable[[Array], Array], rng: np.random.Generator) -> bool:
        """Whether the steps that were cut differ from others at the same time. `describe` gives [row, value].

        If they do not, each pair's difference is as likely to have either sign, and Hoeffding's bound holds.
        """
        if not self.is_early.any():
            return False
        cut, other = (describe(rows) for rows in self._pairs(rng))
        middle = np.median(np.vstack([cut, other]), axis=0)
        signs = np.sign(np.hstack([cut - other, np.abs(cut - middle) - np.abs(other - middle)]))
        bound = 2 * np.log(2 * signs.shape[1] / _FALSE_ALARMS)
        return bool((signs.sum(0) ** 2 > bound * np.abs(signs).sum(0)).any())

    def _pairs(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Steps that were cut, and for each a step at the same time that was not. None is used twice."""
        time, sides = self._episodes.time, []
        for is_member in (self.is_early, ~self._episodes.is_last):
            rows = rng.permutation(np.flatnonzero(is_member))
            rows = rows[time[rows].argsort(kind="stable")]
            rank = np.arange(len(rows)) - time[rows].searchsorted(time[rows])
            sides.append((rows, time[rows] * self._episodes.count + rank))
        (cut, cut_keys), (other, other_keys) = sides
        _, left, right = np.intersect1d(cut_keys, other_keys, assume_unique=True, return_indices=True)
        chosen = rng.permutation(len(left))[:_MOST_PAIRS]
        return cut[left[chosen]], other[right[chosen]]


def time_limit(episodes: Episodes) -> int | None:
    """The longest length, if an episode was cut there, or too many end there for chance."""
    longest = int(episodes.lengths.max())
    reach_it = episodes.lengths == longest
    return (
        longest if episodes.is_cut[reach_it].any() or reach_it.sum() >= max(3, episodes.count / 20) else None
    )
