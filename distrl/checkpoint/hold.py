"""A learner's hold on its run's directory, which lasts for as long as its lock file is in there."""

import contextlib
import errno
import itertools
import logging
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from distrl.checkpoint.claim import LOCK_FILE
from distrl.checkpoint.handle import DirectoryHandle

log = logging.getLogger(__name__)

_RECOVERED = "-recovered"
_FORMER_ENDING = re.compile(rf"({_RECOVERED}(-\d+)?)?( \(deleted\))?$")


class Hold:
    """Raises BlockingIOError if another learner has the directory. The system lets go however we end."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.directory, self._locks, self._lock_file = _take(path)
        self._lost: DirectoryHandle | None = None  # stays open, so that its anchor leads to nothing else

    def is_lost(self) -> bool:
        """Also while it is still being deleted, as by an `mv` that has copied it to another disk."""
        try:
            return not os.path.samestat(self._lock_file, os.stat(self.directory.anchor() / LOCK_FILE))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ESTALE)

    def recover(self) -> None:
        """Takes a new directory beside the lost one, whose own path is left free for another run."""
        lost = self.directory.location()
        stem = _FORMER_ENDING.sub("", lost.name, count=1) + _RECOVERED
        lost.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := lost.parent / (stem if number == 1 else f"{stem}-{number}")).mkdir()
                break
        try:
            taken = _take(path)
        except OSError:
            with contextlib.suppress(OSError):  # or each attempt would leave one
                path.rmdir()
            raise
        self._let_go()
        self._lost = self.directory
        self.directory, self._locks, self._lock_file = taken
        log.warning(
            "The run's directory has been deleted, or moved to another disk. The run goes on in %s, and is "
            "saved there.",
            path,
        )

    def close(self) -> None:
        self._let_go()
        self.directory.close()

    def _let_go(self) -> None:
        with contextlib.suppress(OSError):  # on a network disk, what another host has deleted is stale
            self._locks.close()
        if self._lost:
            self._lost.close()


class HeldPath:
    """A path in the held directory. It is the anchor's as a path, and the present name's as a text."""

    def __init__(self, hold: Hold, inside: Path = Path()) -> None:
        self._hold, self._inside = hold, inside

    def __truediv__(self, name: str | Path) -> "HeldPath":
        return HeldPath(self._hold, self._inside / name)

    def __fspath__(self) -> str:
        return str(self._hold.directory.anchor() / self._inside)

    def __str__(self) -> str:
        return str(self._hold.directory.name() / self._inside)


def _take(path: Path) -> tuple[DirectoryHandle, ExitStack, os.stat_result]:
    directory = DirectoryHandle(path)
    try:
        with ExitStack() as locks:
            _lock(directory, locks)
            lock_file = os.stat(directory.anchor() / LOCK_FILE)
            return directory, locks.pop_all(), lock_file
    except OSError:
        directory.close()
        raise


def _lock(directory: DirectoryHandle, locks: ExitStack) -> None:
    if sys.platform == "win32":
        import filelock

        try:
            locks.enter_context(filelock.FileLock(directory.anchor() / LOCK_FILE, timeout=0))
        except filelock.Timeout:
            raise BlockingIOError from None
        return
    import fcntl

    # The directory's own lock cannot be deleted from under us. The file's also reaches other hosts.
    fcntl.flock(directory.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    locks.callback(fcntl.flock, directory.descriptor, fcntl.LOCK_UN)  # a forked child shares it
    file = os.open(LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666, dir_fd=directory.descriptor)
    locks.callback(os.close, file)
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    locks.callback(fcntl.flock, file, fcntl.LOCK_UN)
