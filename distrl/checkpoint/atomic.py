"""Writes files atomically, so that each is either complete or absent."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from distrl.core.errors import InputError

_READER_PAUSES = (0.05, 0.2, 0.75) if sys.platform == "win32" else ()  # seconds


def remove_unfinished(directory: Path, names: str) -> None:
    """Deletes the partial files that a killed writer left, for the file names that match `names`."""
    for path in directory.glob(f".{names}.part"):
        path.unlink(missing_ok=True)


def remove_obsolete(path: Path) -> None:
    """Windows refuses while a reader has the file open. It is then left for the next time."""
    with contextlib.suppress(PermissionError) if sys.platform == "win32" else contextlib.nullcontext():
        path.unlink()


def require_writable(key: str, value: Path, file: Path | None = None) -> None:
    """Checks that `value`, or a `file` in it, could be created with its parents. It creates nothing."""
    path = file or value
    try:
        if not os.path.exists(path):
            nearest = next(one for one in path.absolute().parents if os.path.lexists(one))
            tempfile.TemporaryFile(dir=nearest).close()
        elif path.is_file() or path.is_dir():
            path.open("ab").close()
        else:  # opening a pipe would wait for ever
            raise ValueError("Not a regular file")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{key} is {value}, which cannot be written: {reason}. Choose another path."
        ) from None


def write_atomically(path: Path, data: bytes) -> None:
    with writing_atomically(path) as file:
        file.write(data)


@contextlib.contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(path, unfinished)
    finally:
        unfinished.unlink(missing_ok=True)
    if sys.platform != "win32":  # the new name survives a power cut only once its directory is synced
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _replace(path: Path, unfinished: Path) -> None:
    """Windows refuses while a reader has the old file open."""
    for pause in _READER_PAUSES:
        with contextlib.suppress(PermissionError):
            unfinished.replace(path)
            return
        time.sleep(pause)
    unfinished.replace(path)
