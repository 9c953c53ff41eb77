"""Locks a live run's directory, follows it if it moves, and finds its files that were deleted or altered."""

import contextlib
import errno
import itertools
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from distrl.checkpoint.atomic import writing_atomically
from distrl.checkpoint.layout import LOCK_FILE

log = logging.getLogger(__name__)

_RECOVERED = "-recovered"
_OLD_SUFFIX = re.compile(rf"({_RECOVERED}(-\d+)?)?( \(deleted\))?$")


class DirectoryHandle:
    """An open directory, which can be found again after it has moved.

    Windows cannot open a directory this way, but neither does it move or delete one with an open file.
    """

    def __init__(self, path: Path) -> None:
        self._given, self._opened_at = path, path.resolve()
        self.descriptor = -1 if sys.platform == "win32" else os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._process = os.path.realpath("/proc/self")  # by its number, so that children can use it

    def stable_path(self) -> Path:
        """The path to write to. On Linux it leads through the descriptor, so a move cannot affect it."""
        if sys.platform == "linux":
            return Path(self._process, "fd", str(self.descriptor))
        return self.location()

    def location(self) -> Path:
        """Where it is now. Linux adds " (deleted)" to where it was, if it is gone."""
        if sys.platform == "linux":
            return self.stable_path().readlink()
        if sys.platform == "darwin":
            import fcntl

            with contextlib.suppress(OSError):
                found = fcntl.fcntl(self.descriptor, fcntl.F_GETPATH, bytes(1024))
                return Path(os.fsdecode(found.partition(b"\0")[0]))
        return self._opened_at

    def name(self) -> Path:
        """The path to show and to read from: the one that was given, for as long as that leads here."""
        with contextlib.suppress(OSError):
            if os.path.samefile(self._given, self.stable_path()):
                return self._given
        return self.location()

    def close(self) -> None:
        if sys.platform != "win32":
            os.close(self.descriptor)


class DirectoryLock:
    """Raises BlockingIOError if another learner has the directory. The lock ends with the process."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._locks = _Locks(path)
        self._lost: DirectoryHandle | None = None  # stays open, so that its descriptor is not reused

    @property
    def directory(self) -> DirectoryHandle:
        return self._locks.directory

    def is_lost(self) -> bool:
        """Whether the lock file is gone. That shows a deletion early, as by an `mv` to another disk."""
        return not self._locks.has_file()

    def recover(self, wanted: Path | None = None) -> None:
        """Takes a new directory, by default beside the lost one, whose path is left free for another run."""
        try:
            self._move_to(wanted or recovery_path(self.directory.location()))
        except OSError:  # as for a volume, whose parent cannot be written
            if not self._locks.renew_file():
                raise
            log.warning("The run's %s was deleted. The run goes on in %s.", LOCK_FILE, self.directory.name())

    def close(self) -> None:
        self._release()
        self.directory.close()

    def _move_to(self, wanted: Path) -> None:
        path = new_directory(wanted)
        try:
            taken = _Locks(path)
        except OSError:
            with contextlib.suppress(OSError):  # or each attempt would leave one
                path.rmdir()
            raise
        self._release()
        self._lost, self._locks = self.directory, taken
        log.warning(
            "The run's directory has been deleted, or moved to another disk. The run goes on in %s, and is "
            "saved there.",
            path,
        )

    def _release(self) -> None:
        self._locks.release()
        if self._lost:
            self._lost.close()


def recovery_path(lost: Path) -> Path:
    """Where a run continues when its directory is deleted: NAME-recovered."""
    return lost.parent / (_OLD_SUFFIX.sub("", lost.name, count=1) + _RECOVERED)


def new_directory(wanted: Path) -> Path:
    """Creates `wanted`, with a number after its name if that is taken."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")).mkdir()
            break
    return path


class TrackedPath:
    """A path in the locked directory. `Path(...)` gives one to write to, and `str(...)` one to show."""

    def __init__(self, lock: DirectoryLock, inside: Path = Path()) -> None:
        self._lock, self._inside = lock, inside

    def __truediv__(self, name: str | Path) -> "TrackedPath":
        return TrackedPath(self._lock, self._inside / name)

    def __fspath__(self) -> str:
        return str(self._lock.directory.stable_path() / self._inside)

    def __str__(self) -> str:
        return str(self._lock.directory.name() / self._inside)


class _Locks:
    """Two locks: the directory's own, which cannot be deleted, and a file's, which other hosts also see."""

    def __init__(self, path: Path) -> None:
        self.directory = DirectoryHandle(path)
        self._on_directory, self._on_file = ExitStack(), ExitStack()
        self._file: os.stat_result | None = None
        self._is_taken = False  # by another learner, after our lock file was deleted
        try:
            self._lock_directory()
            self._lock_file()
        except OSError:
            self.release()
            self.directory.close()
            raise

    def has_file(self) -> bool:
        try:
            found = os.stat(self.directory.stable_path() / LOCK_FILE)
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ESTALE)
        return self._file is not None and os.path.samestat(self._file, found)

    def renew_file(self) -> bool:
        """Creates the lock file again. Returns False if the directory is gone, or another learner has it."""
        if self._is_taken or not os.path.isdir(self.directory.location()):
            return False
        self._release_file()
        try:
            self._lock_file()
        except BlockingIOError:
            self._is_taken = True
        return not self._is_taken

    def release(self) -> None:
        self._release_file()
        with contextlib.suppress(OSError):
            self._on_directory.close()

    def _release_file(self) -> None:
        self._file = None
        with contextlib.suppress(OSError):  # on a network disk, what another host has deleted is stale
            self._on_file.close()

    def _lock_directory(self) -> None:
        if sys.platform == "win32":
            return
        import fcntl

        try:
            fcntl.flock(self.directory.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # some file systems, such as NFS, lock no directories
            return
        # Closing the descriptor would not unlock it, since a forked child shares it.
        self._on_directory.callback(fcntl.flock, self.directory.descriptor, fcntl.LOCK_UN)

    def _lock_file(self) -> None:
        import filelock  # slow to import, and only a learner needs it

        path = self.directory.stable_path() / LOCK_FILE
        try:
            self._on_file.enter_context(filelock.FileLock(path, timeout=0, thread_local=False))
        except filelock.Timeout:
            raise BlockingIOError from None
        self._file = os.stat(path)


RunPath = Path | TrackedPath
FileStamp = tuple[int, int] | None  # a file's size and when it was last written, if it is there


def file_stamp(target: RunPath) -> FileStamp:
    try:
        found = os.stat(target)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def is_altered(target: RunPath, known: FileStamp) -> bool:
    """Whether something else has deleted the file, or written to it."""
    return known is None or file_stamp(target) != known


def user_path(target: RunPath) -> Path:
    """The path as the user knows it, for reading and for messages."""
    return Path(str(target))


@contextlib.contextmanager
def writing_to(target: RunPath) -> Iterator[Path]:
    """Yields the path to write to. An OSError in the block then names the file as the user knows it."""
    try:
        yield Path(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None


def restore_deleted(file: IO[bytes], target: RunPath) -> bool:
    """Copies an open file back to `target` if it was deleted from there, and returns whether it did."""
    if os.path.exists(target) and os.fstat(file.fileno()).st_nlink:
        return False
    with writing_to(target) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_atomically(path) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
    return True
