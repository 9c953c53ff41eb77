"""What can be told of a run's directory without loading a checkpoint."""

import contextlib
from pathlib import Path

from distrl.core.errors import InputError

CHECKPOINTS = "checkpoints"


def first_grid_run(directory: Path) -> Path | None:
    """One of the runs of a grid, if this is a grid's directory."""
    with contextlib.suppress(OSError, ValueError):
        return min(directory.glob(f"*=*/{CHECKPOINTS}")).parent
    return None


def require_no_grid(directory: Path) -> None:
    if run := first_grid_run(directory):
        raise InputError(f"{directory} holds a grid of runs. Give one of them, such as {run}.")
