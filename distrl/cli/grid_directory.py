"""Where a grid without a `run_dir` goes once its code or its `init_from` has changed."""

import functools
from dataclasses import replace
from pathlib import Path

from distrl.agent.provenance import own_directory, stored_run
from distrl.agent.resolution import Request
from distrl.config.grid import Cell, Grid


def in_own_directory(grid: Grid) -> Grid:
    """A grid without a `run_dir` gets a new directory once its code or its `init_from` has changed."""

    @functools.cache
    def request(number: int) -> Request:
        with grid.cells[number].named_in_errors():
            return Request(grid.cells[number].given)

    def has_changed(directory: str) -> bool | None:
        found = (stored_run(in_directory(cell, directory).given.keys["run_dir"]) for cell in grid.cells)
        changes = [request(number).changes(stored) for number, stored in enumerate(found) if stored]
        return any(changes) if changes else None

    if not grid.has_default_directory:
        return grid
    takes_newest = grid.cells[0].given.keys.get("resume_changed") is True
    directory = own_directory(str(grid.directory), takes_newest, has_changed)
    return replace(
        grid, directory=Path(directory), cells=[in_directory(cell, directory) for cell in grid.cells]
    )


def in_directory(cell: Cell, directory: str) -> Cell:
    run_dir = str(Path(directory, Path(cell.given.keys["run_dir"]).name))
    return replace(cell, given=replace(cell.given, keys=cell.given.keys | {"run_dir": run_dir}))
