"""An open directory, and paths that lead into it wherever it is moved."""

import contextlib
import os
import sys
from pathlib import Path


class DirectoryHandle:
    """An open directory, which can be found again after it has moved.

    Windows cannot open a directory this way, but neither does it move or delete one with an open file.
    """

    def __init__(self, path: Path) -> None:
        self._given, self._opened_at = path, path.resolve()
        self.descriptor = -1 if sys.platform == "win32" else os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._process = os.path.realpath("/proc/self")  # by its number, so that children can use it

    def anchor(self) -> Path:
        """The path to write to. On Linux it leads through the descriptor, so a move cannot affect it."""
        if sys.platform == "linux":
            return Path(self._process, "fd", str(self.descriptor))
        return self.location()

    def location(self) -> Path:
        """Where it is now. Linux adds " (deleted)" to where it was, if it is gone."""
        if sys.platform == "linux":
            return self.anchor().readlink()
        if sys.platform == "darwin":
            import fcntl

            with contextlib.suppress(OSError):
                found = fcntl.fcntl(self.descriptor, fcntl.F_GETPATH, bytes(1024))
                return Path(os.fsdecode(found.partition(b"\0")[0]))
        return self._opened_at

    def name(self) -> Path:
        """The path to show and to read from: the one that was given, for as long as that leads here."""
        with contextlib.suppress(OSError):
            if os.path.samefile(self._given, self.anchor()):
                return self._given
        return self.location()

    def close(self) -> None:
        if sys.platform != "win32":
            os.close(self.descriptor)
