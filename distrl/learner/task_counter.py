"""Keeps the means of recent episodes apart from those of an earlier task, after a call has changed it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from distrl.checkpoint.progress import ENOUGH_EPISODES, Progress
from distrl.core.fragment import Fragment
from distrl.core.ranks import ALONE, Ranks
from distrl.learner.batch import Batch, BatchCounter


class _CountedTask(NamedTuple):
    calls: int  # how many have led to it
    first_version: int  # of the policy that is sure to meet it
    counter: BatchCounter


class TaskCounter:
    """After a call, a second counter takes only episodes that begin later, and takes over once it has enough.

    Until then the first goes on, so that a run that is called all the time still has its means.
    """

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self._shown = self._newest = _CountedTask(0, 0, BatchCounter(ranks))
        self._untrained: deque[tuple[int, int]] = deque()  # each batch's measured and working calls

    def note_calls(self, calls: int, first_version: int) -> None:
        """Another thread may be in `add` meanwhile."""
        if calls:
            counter = BatchCounter(self._ranks)
            counter.forget_before(first_version)
            self._newest = _CountedTask(calls, first_version, counter)

    def add(self, fragment: Fragment, own: Sequence[Fragment]) -> Batch:
        batch, newest = self._shown.counter.add(fragment, own), self._newest
        if newest is not self._shown:
            recent = newest.counter.add(fragment, own).recent
            if recent and (recent.is_full or recent.episodes >= ENOUGH_EPISODES):
                batch, self._shown = batch._replace(recent=recent), newest
        works = any(one.version >= newest.first_version and len(one["episode_return"]) for one in own)
        self._untrained.append((self._shown.calls, newest.calls if works else 0))
        return batch

    def note_trained(self, progress: Progress) -> None:
        """Call it for each batch, in order."""
        measured, working = self._untrained.popleft()
        progress.measured_calls = max(progress.measured_calls, measured)
        progress.working_calls = max(progress.working_calls, working)
