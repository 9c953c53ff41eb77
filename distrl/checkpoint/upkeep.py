"""Finds the files of a live run that were deleted or altered, so that its learner can write them again."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from distrl.checkpoint.atomic import writing_atomically
from distrl.checkpoint.hold import HeldPath

Place = Path | HeldPath
Stamp = tuple[int, int] | None  # a file's size and when it was last written, if it is there


def stamp(place: Place) -> Stamp:
    try:
        found = os.stat(place)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def is_altered(place: Place, known: Stamp) -> bool:
    """Whether something else has deleted the file, or written to it."""
    return known is None or stamp(place) != known


def named(place: Place) -> Path:
    """For reading, where an error should name the file as the user knows it."""
    return Path(str(place))


@contextlib.contextmanager
def writing_to(place: Place) -> Iterator[Path]:
    """An error from within names the file as the user knows it."""
    try:
        yield Path(place)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(place)) from None


def put_back(file: IO[bytes], place: Place) -> bool:
    """An open file can still be read once it is deleted. Returns whether it had to be copied to `place`."""
    if os.path.exists(place) and os.fstat(file.fileno()).st_nlink:
        return False
    with writing_to(place) as path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_atomically(path) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
    return True
