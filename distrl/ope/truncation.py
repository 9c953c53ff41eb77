"""Tells the time limit, which ends an episode, from an earlier truncation, which only hides its rest.

The episodes that go on stand in for those that are cut short at the same step (Kaplan and Meier 1958). That
is right if being cut does not depend on the state, which `depend_on` tests. An episode that is still
open where the log stops is cut short too, however long it is.
"""

from collections.abc import Callable

import numpy as np

from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes

_MOST_PAIRS = 1000
_FALSE_ALARMS = 0.01
_MOST_STOOD_FOR, _ENOUGH_GOING_ON = 10, 30  # episodes for each that goes on, unless so many do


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
        log_kept = np.log(np.where(going_on > 0, kept, 1))
        self.log_weight: Array = (log_kept - log_kept.cumsum())[time]
        # [time] how many episodes go on after it, with too few logged ones to stand in for them
        running = (cut + going_on) * np.exp(log_kept - log_kept.cumsum())
        self._unseen = np.where(going_on < _ENOUGH_GOING_ON, running - _MOST_STOOD_FOR * going_on, 0).clip(0)

    def unseen(self, gamma: float) -> tuple[float, int]:
        """The discounted share of episodes whose rest the logs stop too soon to show, and after what step."""
        shares = self._unseen * gamma ** np.arange(1, len(self._unseen) + 1) / self._episodes.count
        return (float(shares.max()), int(shares.argmax()) + 1) if np.any(self._episodes.is_open) else (0.0, 0)

    def depend_on(self, describe: Callable[[Array], Array], rng: np.random.Generator) -> bool:
        """Whether the steps that were cut differ from others at the same time. `describe` gives [row, value].

        If they do not, each pair's difference is as likely to have either sign, and Hoeffding's bound holds.
        """
        episodes = self._episodes
        # A run's open episodes are its newest policy's, whose states differ without being why they were cut.
        is_blind = np.broadcast_to(episodes.is_open & episodes.is_stopped_blindly, episodes.count)
        if not (is_suspect := self.is_early & ~is_blind[episodes.episode]).any():
            return False
        if not len((pairs := self._pairs(is_suspect, rng))[0]):
            return False
        cut, other = map(describe, pairs)
        middle = np.median(np.vstack([cut, other]), axis=0)
        signs = np.sign(np.hstack([cut - other, np.abs(cut - middle) - np.abs(other - middle)]))
        bound = 2 * np.log(2 * signs.shape[1] / _FALSE_ALARMS)
        return bool((signs.sum(0) ** 2 > bound * np.abs(signs).sum(0)).any())

    def _pairs(self, is_cut: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Steps that were cut, and for each a step at the same time that was not. None is used twice."""
        time, sides = self._episodes.time, []
        for is_member in (is_cut, ~self._episodes.is_last):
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
    if (reach_it & episodes.is_cut & np.logical_not(episodes.is_open)).any():
        return longest
    is_common = reach_it.sum() >= max(3, episodes.count / 20)
    return longest if is_common and not (reach_it & episodes.is_open).any() else None
