"""Saves checkpoints in the background, tracks the best policy, and waits for space on a full disk."""

import errno
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from distrl.checkpoint.blocks import BlockFiles
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import SECTIONS, Checkpoint, DamagedCheckpoint
from distrl.checkpoint.progress import ENOUGH_EPISODES, Progress
from distrl.core.interfaces import ReplayStore
from distrl.core.printing import ThrottledWarnings
from distrl.core.specs import Arrays
from distrl.telemetry.catalog import MetricValues

log = logging.getLogger(__name__)

_COPIED_BYTES = 8 << 20  # once this much of the replay is copied, the rest waits until that is written
# The replay buffer leaves space on the disk for this many checkpoints, and for the logs.
_RESERVED_CHECKPOINTS, _RESERVED_BYTES = 3, 1 << 20
_CHECK_SECONDS = 1.0  # between checks that the directory still exists
_RETRY_SECONDS = 0.5
_SIGNALLED_WAIT_SECONDS = 5.0  # whoever sent a SIGTERM may follow it with SIGKILL after 10


class _Share(NamedTuple):
    """One rank's share of the replay, during a save."""

    store: ReplayStore
    files: BlockFiles
    kept: range  # the blocks that the checkpoint needs
    waiting: deque[int]  # those that are yet to be copied
    missed: list[int]  # those that their rank did not send


class Saver:
    """Copies the state on the training thread, and writes it on another.

    A save writes whatever the directory lacks: what is new, what an earlier save could not write, and what
    has been deleted since.
    """

    def __init__(
        self,
        directory: RunDirectory,
        interval: float,
        snapshot: Callable[[], Checkpoint],
        replay: Sequence[ReplayStore],
        on_saved: Callable[[Checkpoint], None] = lambda checkpoint: None,
        is_evaluated: bool = False,
    ) -> None:
        """`replay` has each rank's share, if the run has a replay.

        The stored best policy's evaluation counts only if `is_evaluated`, or nothing could beat it.
        """
        self.restorers: list[Callable[[], None]] = [directory.restore_texts]  # called after each checkpoint
        self._directory, self._interval = directory, interval
        self._snapshot, self._replay, self._on_saved = snapshot, replay, on_saved
        self._saved_at = self._checked_at = time.monotonic()
        self._changed_at: float | None = None  # of the oldest update that is not saved
        self._changed_since_copy_at: float | None = None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._steps: Iterator[Future[Any]] = iter(())  # of the save that is under way
        self._write: Future[Any] | None = None  # that this save waits for
        self._failures = ThrottledWarnings(log)
        self._error: OSError | None = None  # why the last save, or a part of it, failed
        self._has_made_room = False  # the last save deleted the replay of another number of ranks
        self._unsaved_best: Checkpoint | None = None
        try:
            best = directory.best()
        except DamagedCheckpoint as error:
            log.warning("%s It will be replaced.", error)
            best = None
        self._saved_best = best
        self._best_rank = _rank(best.progress if best else Progress())
        self.evaluated_best = best if best and is_evaluated and best.progress.current_evaluation else None
        self._keeping: Future[Any] | None = None
        self._is_wanted = False  # the next save does not wait for its interval

    def note_calls(self, count: int) -> None:
        """A best policy from before the last call was best at another task, so the next one replaces it."""
        if (best := self._unsaved_best or self._saved_best) and best.progress.calls.count != count:
            self._best_rank, self.evaluated_best = _rank(Progress()), None

    def keep(self, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint that stays. If the disk is still busy with the last one, it waits for that."""
        self._finish_keeping()
        self._keeping = self._writer.submit(self._directory.save_kept, checkpoint)
        self._is_wanted = True  # or a run that resumes after a crash would keep the same steps again

    def note_update(self, progress: Progress, policy: Callable[[], Checkpoint] | None) -> None:
        """Keeps the policy in memory if it is the best, so that a peak between two saves is not missed."""
        self._changed_since_copy_at = self._changed_since_copy_at or time.monotonic()
        self._changed_at = self._changed_at or self._changed_since_copy_at
        if policy and not self.evaluated_best and _rank(progress) > self._best_rank:
            self._best_rank, self._unsaved_best = _rank(progress), policy()

    def note_evaluated(self, policy: Checkpoint) -> None:
        """Any evaluation outranks a mean return from training, which covers earlier, noisy policies."""
        if not self.evaluated_best or _is_better(policy, self.evaluated_best):
            self.evaluated_best = self._unsaved_best = policy

    def save_if_due(self) -> None:
        """Begins a save, or takes it a step further. It never waits for the disk."""
        if self._write and self._write.done():
            self._advance()
        if self._keeping and self._keeping.done():
            self._finish_keeping()
        if not self._write and self._is_due():
            self._steps = self._saving()
            self._advance()

    def save(self, should_retry: Callable[[OSError], bool] = lambda error: False) -> None:
        """Returns once a checkpoint is on the disk. It only warns if the replay or a log is not."""
        self._finish()
        while True:
            self._directory.recover()  # where that fails, another attempt would too
            try:
                for write in self._saving():
                    wait([write])
            except OSError as error:
                is_gone = error.errno in (errno.ENOENT, errno.ESTALE) and self._directory.is_lost()
                if is_gone or should_retry(error):
                    continue
                raise
            if self._error and self._has_made_room:  # or a crash before the next save would lose the replay
                continue
            if not (self._directory.is_lost() or (self._error and should_retry(self._error))):
                break
        if self._error:
            self._failures.count += 1
            log.warning("%s The checkpoint itself is saved.", _describe(self._error))

    def save_best(self, last_version: int) -> None:
        """Saves only the best policy, for a run whose versions after `last_version` are broken."""
        self._finish()
        self._directory.recover()
        if (best := self._best_to_write()) and (
            best is self._saved_best or best.progress.version <= last_version
        ):
            self._directory.save_best(best)

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)

    def metric_values(self) -> MetricValues:
        return {
            "checkpoint_age_seconds": time.monotonic() - self._changed_at if self._changed_at else 0.0,
            "checkpoint_interval_seconds": self._interval,
            "checkpoint_failures": self._failures.count,
        }

    def _is_due(self) -> bool:
        now = time.monotonic()
        if self._is_wanted or ((self._changed_at or self._error) and now - self._saved_at >= self._interval):
            return True
        if now - self._checked_at < _CHECK_SECONDS:
            return False
        self._checked_at = now
        return self._directory.is_lost()

    def _advance(self) -> None:
        self._write = None
        try:
            self._write = next(self._steps, None)
        except OSError as error:
            self._error = error.with_traceback(None)
        if self._error and not self._write:
            self._failures.warn(
                f"{_describe(self._error)} What is stored stays, and the next save tries again."
            )

    def _finish_keeping(self) -> None:
        keeping, self._keeping = self._keeping, None
        try:
            if keeping:
                keeping.result()
        except OSError as error:
            self._failures.warn(f"{_describe(error)} The run goes on without that checkpoint.")

    def _finish(self) -> None:
        self._finish_keeping()
        while self._write:
            wait([self._write])
            self._advance()

    def _saving(self) -> Iterator[Future[Any]]:
        """Makes one save. It yields each write that must end before it can continue.

        The replay is written first, a few blocks at a time, so a block may be newer than its checkpoint.
        """
        self._saved_at, self._error, self._is_wanted = time.monotonic(), None, False
        self._directory.recover()
        checkpoint = self._snapshot()
        best, self._changed_since_copy_at = self._best_to_write(), None
        submit, all_files = self._writer.submit, self._directory.replay_shares(len(self._replay))
        shares = list(map(_begin_saving, self._replay, all_files))
        reserved_bytes = _RESERVED_CHECKPOINTS * _size(checkpoint) + _RESERVED_BYTES
        blocks, unsaved, copying = {}, set[int](), None
        while share := next((one for one in shares if one.waiting), None):
            blocks, unsaved = _copy_blocks(share), share.store.unsaved
            copying = submit(share.files.write, blocks, reserved_bytes)
            if any(one.waiting for one in shares):  # the last blocks and the checkpoint need no pause between
                yield copying
                if copying.exception():
                    break
        write = submit(self._write_checkpoint, checkpoint, shares, copying)
        best_write = submit(self._directory.save_best, best) if best else write
        yield best_write
        if copying:
            unsaved.update(blocks)  # those that were not written
            self._attempt(copying.result)
        write.result()
        self._on_saved(checkpoint)
        self._changed_at = self._changed_since_copy_at
        for restore in self.restorers:
            self._attempt(restore)
        best_write.result()
        self._saved_best = best or self._saved_best
        if self._unsaved_best is best:
            self._unsaved_best = None

    def _best_to_write(self) -> Checkpoint | None:
        return self._unsaved_best or (self._saved_best if self._directory.is_best_altered() else None)

    def _attempt(self, write: Callable[[], object]) -> None:
        try:
            write()
        except OSError as error:
            self._error = self._error or error.with_traceback(None)

    def _write_checkpoint(
        self, checkpoint: Checkpoint, shares: list[_Share], last_blocks: Future[None] | None
    ) -> None:
        """A block is deleted only once a checkpoint that has no use for it is on the disk."""
        self._directory.save(checkpoint)
        is_complete = not (last_blocks and last_blocks.exception())
        for share in shares:
            share.files.keep(share.kept, is_complete and not share.missed)
        self._has_made_room = bool(shares) and shares[0].files.remove_other_divisions()


class SpaceWaiter:
    """Retries a run's last writes while the disk is full. All of them share one time limit."""

    def __init__(self, seconds: float, is_signalled: Callable[[], bool]) -> None:
        self._seconds, self._is_signalled = seconds, is_signalled
        self._began: float | None = None

    def until_written(self, write: Callable[[], None]) -> None:
        while True:
            try:
                return write()
            except OSError as error:
                if not self.should_retry(error):
                    raise

    def should_retry(self, error: OSError) -> bool:
        """Pauses before it returns True."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return False
        seconds = min(self._seconds, _SIGNALLED_WAIT_SECONDS) if self._is_signalled() else self._seconds
        if self._began is None:
            self._began = time.monotonic()
            log.warning(
                "The disk has no room for %s. Free some; the run waits %g s.", error.filename, seconds
            )
        if time.monotonic() - self._began >= seconds:
            return False
        time.sleep(_RETRY_SECONDS)
        return True


def _describe(error: OSError) -> str:
    return f"Could not write {error.filename or 'a checkpoint'} ({error.strerror})."


def _size(checkpoint: Checkpoint) -> int:
    return sum(array.nbytes for name in SECTIONS for array in getattr(checkpoint, name).values())


def _begin_saving(store: ReplayStore, files: BlockFiles) -> _Share:
    store.unsaved.update(files.altered())
    kept, waiting = store.numbers(), deque(sorted(store.unsaved))
    if kept and kept.start in waiting and files.has(kept.start):
        waiting.remove(kept.start)
        waiting.append(kept.start)  # its file loses the oldest rows, so their successors go first
    return _Share(store, files, kept, waiting, [])


def _copy_blocks(share: _Share) -> dict[int, Arrays]:
    """Copies the first few of the waiting blocks, which then count as saved."""
    replay, blocks, size = share.store, {}, 0
    while share.waiting and size < _COPIED_BYTES:
        if (number := share.waiting.popleft()) in replay.numbers():
            if not (block := replay.block(number)):
                share.missed.append(number)
                continue
            blocks[number] = block
            size += sum(array.nbytes for array in block.values())
        replay.unsaved.discard(number)
    return blocks


def _is_better(policy: Checkpoint, best: Checkpoint) -> bool:
    new, old = policy.progress.current_evaluation, best.progress.current_evaluation
    assert new, "it is this policy that was evaluated"
    assert old
    if new.is_cut_sooner_than(old) or old.is_cut_sooner_than(new):  # their means cannot be compared
        return new.max_steps > old.max_steps
    is_more_certain = new.confirms(policy.config.stop_return) and new.episodes > old.episodes
    return is_more_certain or (new.mean, new.version) >= (old.mean, old.version)


def _rank(progress: Progress) -> tuple[int, float, int]:
    """Orders policies that have no evaluation by their mean return in training.

    A mean over a few early episodes may be luck, so one over more episodes outranks it. Of equal means the
    later wins, since the noise-free policy may lag behind when exploration first reaches the top.

    After a call of the environments, the later policy wins until the mean covers only the new task.
    """
    if progress.measured_calls < progress.calls.count:
        return 0, -math.inf, progress.episodes
    mean = -math.inf if progress.mean_return is None else progress.mean_return
    return min(progress.recent_episodes, ENOUGH_EPISODES), mean, progress.episodes
