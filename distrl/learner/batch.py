"""The batch that the learner's loop takes, with what it adds to the run's recent means."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from distrl.core.episode_stats import RecentEpisodes, RecentMeans
from distrl.core.fragment import Fragment, merge
from distrl.core.rank_batches import episodes_of, gather_fragments
from distrl.core.ranks import ALONE, Ranks


class Batch(NamedTuple):
    fragment: Fragment  # what this learner rank trains on, `[time, env, ...]`
    mean_version: float  # over all ranks
    own_steps: int  # that this rank's actors collected
    recent: RecentMeans | None  # the means of all ranks' recent episodes, these included


class BatchCounter:
    """Makes each round's `Batch`. It reads only flags and the arrays of ended episodes."""

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self._ranks, self._episodes = ranks, RecentEpisodes()

    def forget_before(self, version: int) -> None:
        """Starts the means again, from the episodes that this policy version and later ones begin."""
        self._episodes = RecentEpisodes(version)

    def add(self, fragment: Fragment, own: Sequence[Fragment]) -> Batch:
        """All ranks must call it together. `own` are the fragments of this rank's actors in this round.

        With one rank, `fragment` must be those side by side.
        """
        collected, joined = own, fragment
        if self._ranks.size > 1:
            collected = gather_fragments(self._ranks, [episodes_of(one) for one in own])
            joined = merge(collected)
        recent = self._episodes.add(joined, [one.source for one in collected])
        mean_version = fmean(one.version for one in collected)
        return Batch(fragment, mean_version, sum(one.steps for one in own), recent)
