"""When checkpoints are written, and which policy is the best so far."""

import errno
import logging
import math
import time
from collections.abc import Callable

from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint, DamagedCheckpoint
from distrl.checkpoint.progress import RECENT_EPISODES, Progress
from distrl.core.interfaces import ReplayStore
from distrl.core.sparing import SparingWarnings
from distrl.telemetry.catalog import Figures

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        directory: RunDirectory,
        interval: float,
        snapshot: Callable[[], Checkpoint],
        archive: ReplayStore | None,
        on_saved: Callable[[Checkpoint], None] = lambda checkpoint: None,
    ) -> None:
        self._on_saved = on_saved
        self._directory = directory
        self._archive = archive
        self._interval = interval
        self._snapshot = snapshot
        self._saved_at = time.monotonic()
        self._changed_at: float | None = None  # of the oldest update that is not saved
        self._failures = SparingWarnings(log)
        self._unsaved_best: Checkpoint | None = None
        try:
            best = directory.best()
        except DamagedCheckpoint as error:
            log.warning("%s It will be replaced.", error)
            best = None
        self._best_rank = _rank(best.progress if best else Progress())

    def note_update(self, progress: Progress, policy: Callable[[], Checkpoint] | None) -> None:
        """The best policy waits in memory, so that a peak between two checkpoints is not missed."""
        self._changed_at = self._changed_at or time.monotonic()
        if policy and _rank(progress) > self._best_rank:
            self._best_rank, self._unsaved_best = _rank(progress), policy()

    def save_if_due(self) -> None:
        if self._changed_at and time.monotonic() - self._saved_at >= self._interval:
            try:
                self.save()
            except OSError as error:
                self._failures.warn(f"Could not write a checkpoint ({error}). The last one stays in use.")

    def save(self) -> None:
        self._saved_at = time.monotonic()
        checkpoint = self._snapshot()
        if self._archive:
            self._save_with(checkpoint, self._archive)
        else:
            self._directory.save(checkpoint)
        self._on_saved(checkpoint)
        self._changed_at = None
        self.save_best()

    def save_best(self) -> None:
        if self._unsaved_best:
            self._directory.save_best(self._unsaved_best)
            self._unsaved_best = None

    def figures(self) -> Figures:
        return {
            "checkpoint_age_seconds": time.monotonic() - self._changed_at if self._changed_at else 0.0,
            "checkpoint_interval_seconds": self._interval,
            "checkpoint_failures": self._failures.count,
        }

    def _save_with(self, checkpoint: Checkpoint, archive: ReplayStore) -> None:
        """A run can go on without its replay, so the checkpoint has the first claim on the disk."""
        replay = self._directory.replay
        replay.write(archive)
        try:
            self._directory.save(checkpoint)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            log.warning("The disk is full, so the stored replay is deleted to make room for the checkpoint.")
            replay.keep(range(0))
            self._directory.save(checkpoint)
        replay.keep(archive.numbers())


def _rank(progress: Progress) -> tuple[int, float]:
    """A mean over a few early episodes may be luck, so one over ten or more outranks it."""
    mean = progress.mean_return
    return min(progress.episodes, RECENT_EPISODES // 10), -math.inf if mean is None else mean
