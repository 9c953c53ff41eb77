"""Files that are either whole or absent."""

import os
import sys
from pathlib import Path


def remove_unfinished(directory: Path, names: str) -> None:
    """What a writer left when it was killed, of the files that match the pattern `names`."""
    for path in directory.glob(f".{names}.part"):
        path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    if sys.platform != "win32":  # the new name survives a power cut only once its directory is synced
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
