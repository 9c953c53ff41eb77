"""Finds the files of a live run that were deleted or altered, so that its learner can write them again."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from distrl.checkpoint.atomic import writing_atomically
from distrl.checkpoint.hold import TrackedPath

Place = Path | TrackedPath
FileStamp = tuple[int, int] | None  # a file's size and when it was last written, if it is there


def file_stamp(target: Place) -> FileStamp:
    try:
        found = os.stat(target)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def is_altered(target: Place, known: FileStamp) -> bool:
    """Whether something else has deleted the file, or written to it."""
    return known is None or file_stamp(target) != known


def user_path(target: Place) -> Path:
    """The path as the user knows it, for reading and for messages."""
    return Path(str(target))


@contextlib.contextmanager
def writing_to(target: Place) -> Iterator[Path]:
    """Yields the path to write to. An OSError in the block then names the file as the user knows it."""
    try:
        yield Path(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target)) from None


def restore_deleted(file: IO[bytes], target: Place) -> bool:
    """Copies an open file back to `target` if it was deleted from there, and returns whether it did."""
    if os.path.exists(target) and os.fstat(file.fileno()).st_nlink:
        return False
    with writing_to(target) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_atomically(path) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
    return True
