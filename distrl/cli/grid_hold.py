"""A live grid's directory, which its cells follow wherever it is moved."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.handle import DirectoryHandle
from distrl.checkpoint.hold import beside, new_directory
from distrl.core.errors import InputError

log = logging.getLogger(__name__)


class GridHold:
    """It takes no lock, since grids with other cells may share the directory."""

    def __init__(self, path: Path) -> None:
        self._given = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._directory = DirectoryHandle(path)
        except OSError as error:
            raise InputError(f"run_dir {path} cannot be used: {error.strerror}. Choose another.") from None

    @property
    def path(self) -> Path:
        """Its present name."""
        return self._directory.name()

    @property
    def resuming_command(self) -> str:
        """In words, for a message."""
        is_in_place = self.is_lost() or self.path == self._given
        return "the same command" + ("" if is_in_place else f" with run_dir={self.path}")

    def is_lost(self) -> bool:
        return not os.path.isdir(self.path)

    def place_for(self, cell: str) -> Path:
        """If the directory was deleted, its path is left free for another grid or run."""
        if self.is_lost():
            path = new_directory(beside(self._directory.location()))
            former, self._directory = self._directory, DirectoryHandle(path)
            former.close()
            log.warning(
                "The grid's directory has been deleted, or moved to another disk. The grid goes on in %s, "
                "without the runs that had ended.",
                path,
            )
        return self.path / cell

    def close(self) -> None:
        self._directory.close()


class CellDirectory(RunDirectory):
    """It is placed only as it is claimed, since a learner may take seconds to get that far."""

    def __init__(self, grid: GridHold, name: str) -> None:
        super().__init__(grid.path / name)
        self._grid, self._name = grid, name
        self.own_summary: dict[str, Any] = {}  # one that is merely found there may be another run's

    @property
    def resuming_command(self) -> str:
        return self._grid.resuming_command

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self._lay_out(self._grid.place_for(self._name))
        except OSError as error:
            raise InputError(f"The grid's directory is gone, and no other can be made: {error}.") from None
        with super().claimed():
            yield

    def recover(self) -> None:
        """If the whole grid is gone, under its own name in the grid's new directory."""
        if self._hold and self._hold.is_lost():
            place = self._grid.place_for(self._name)
            is_in_grid = self._hold.directory.location().parent == place.parent.resolve()
            self._hold.recover(None if is_in_grid else place)

    def end(self, summary: dict[str, Any]) -> None:
        super().end(summary)
        self.own_summary = self.summary()
