"""Tells the time limit, which ends an episode, from an earlier truncation, which only censors it.

Episodes that go on are weighted up for those that are truncated at the same step (Kaplan and Meier 1958).
That is right if truncation does not depend on the state, which `depend_on` tests. An episode that is still
open where the log stops is censored too, however long it is.
"""

from collections.abc import Callable

import numpy as np

from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes

_MAX_PAIRS = 1000
_FALSE_ALARM_RATE = 0.01
_ENOUGH_CONTINUING = 30  # episodes, to represent any number of censored ones
_MAX_REPRESENTED = 10  # by each continuing episode, where there are fewer than that


class Truncations:
    """The time limit of the logged episodes, and the corrections for those that were truncated before it.

    Attributes:
        is_early: [step] whether the episode was truncated at this step, before the time limit.
        keep_prob: [step] the chance that the log shows the next step, if there is one.
        log_weight: [step] the log of the number of episodes that this one represents by now.
        unseen_share: The discounted share of episodes whose rest the logs stop too soon to show.
        unseen_after: The step after which that share is largest.
    """

    def __init__(self, episodes: Episodes, gamma: float) -> None:
        self._episodes, time = episodes, episodes.time
        self.time_limit = _time_limit(episodes)
        is_truncated = episodes.is_last & episodes.is_cut[episodes.episode]
        self.is_early: Array = is_truncated & (time + 1 != self.time_limit)

        censored, continuing = np.bincount(time, self.is_early), np.bincount(time, ~episodes.is_last)
        keep_prob = 1 - censored / np.maximum(censored + continuing, 1)
        log_keep = np.log(np.where(continuing > 0, keep_prob, 1))
        log_weight = log_keep - log_keep.cumsum()
        self.keep_prob: Array = keep_prob[time]
        self.log_weight: Array = log_weight[time]

        running = (censored + continuing) * np.exp(log_weight)
        unseen = np.where(continuing < _ENOUGH_CONTINUING, running - _MAX_REPRESENTED * continuing, 0).clip(0)
        shares = unseen * gamma ** np.arange(1, len(unseen) + 1) / episodes.count
        self.unseen_share = float(shares.max()) if np.any(episodes.is_open) else 0.0
        self.unseen_after = int(shares.argmax()) + 1

    def depend_on(self, features: Callable[[Array], Array], rng: np.random.Generator) -> bool:
        """A sign test of whether truncated steps differ from others in `features`: [row] -> [row, value].

        If they do not, each pair's difference is as likely to have either sign, and Hoeffding's bound holds.
        """
        episodes = self._episodes
        # A run's open episodes are its newest policy's, whose states differ without being why they were cut.
        is_exempt = np.broadcast_to(episodes.is_open & episodes.is_stop_independent, episodes.count)
        is_tested = self.is_early & ~is_exempt[episodes.episode]
        if not is_tested.any() or not len((pairs := self._pairs(is_tested, rng))[0]):
            return False
        cut, other = map(features, pairs)
        median = np.median(np.vstack([cut, other]), axis=0)
        signs = np.sign(np.hstack([cut - other, np.abs(cut - median) - np.abs(other - median)]))
        bound = 2 * np.log(2 * signs.shape[1] / _FALSE_ALARM_RATE)
        return bool((signs.sum(0) ** 2 > bound * np.abs(signs).sum(0)).any())

    def _pairs(self, is_cut: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Truncated steps, and for each a continuing step at the same time. None is used twice."""
        time, sides = self._episodes.time, []
        for is_member in (is_cut, ~self._episodes.is_last):
            rows = rng.permutation(np.flatnonzero(is_member))
            rows = rows[time[rows].argsort(kind="stable")]
            rank = np.arange(len(rows)) - time[rows].searchsorted(time[rows])
            sides.append((rows, time[rows] * self._episodes.count + rank))
        (cut, cut_keys), (other, other_keys) = sides
        _, left, right = np.intersect1d(cut_keys, other_keys, assume_unique=True, return_indices=True)
        chosen = rng.permutation(len(left))[:_MAX_PAIRS]
        return cut[left[chosen]], other[right[chosen]]


def _time_limit(episodes: Episodes) -> int | None:
    """The longest length, if an episode was truncated there or too many end there for chance."""
    longest = int(episodes.lengths.max())
    is_longest = episodes.lengths == longest
    if (is_longest & episodes.is_cut & np.logical_not(episodes.is_open)).any():
        return longest
    is_common = is_longest.sum() >= max(3, episodes.count / 20)
    return longest if is_common and not (is_longest & episodes.is_open).any() else None
