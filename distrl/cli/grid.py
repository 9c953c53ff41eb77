"""`distrl train` on a grid: checks every cell, trains them in turn, and prints a table of the results."""

import contextlib
import functools
import gc
import logging
import os
import shlex
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrl.actor.launcher import require_launchable
from distrl.agent.provenance import choose_directory, stored_run
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.live_directory import DirectoryHandle, new_directory, recovery_path
from distrl.cli.progress import training_progress
from distrl.config.grid import Cell, Grid
from distrl.core.errors import DistrlError, InputError, RunError
from distrl.core.interrupts import stop_signals
from distrl.core.printing import percent, printable, significant
from distrl.learner.api import run_learner
from distrl.learner.outcome import Interrupted
from distrl.learner.resuming import preview_start

log = logging.getLogger(__name__)

Summary = dict[str, Any]

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {  # a summary's key: its heading and format
    "status": ("status", str),
    "env_steps": ("steps", "{:,}".format),
    "mean_return": ("return", significant),
    "success_rate": ("success", percent),
    "eval_return": ("evaluation", significant),
    "rating": ("rating", "{:z,.0f}".format),
    "eval_score": ("score", "{:.2f}".format),
    "wall_seconds": ("seconds", "{:,.1f}".format),
}


class GridDirectory:
    """Follows the directory if it is moved. It takes no lock, since other grids may share the directory."""

    def __init__(self, path: Path) -> None:
        self._given = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._directory = DirectoryHandle(path)
        except OSError as error:
            raise InputError(f"run_dir {path} cannot be used: {error.strerror}. Choose another.") from None

    @property
    def path(self) -> Path:
        """Where the directory is now."""
        return self._directory.name()

    @property
    def resuming_command(self) -> str:
        is_unmoved = self.is_lost() or self.path == self._given
        return "the same command" + ("" if is_unmoved else f" with run_dir={self.path}")

    def is_lost(self) -> bool:
        return not os.path.isdir(self.path)

    def cell_path(self, cell: str) -> Path:
        """If the directory was deleted, makes a new one beside it and leaves the old path to others."""
        if self.is_lost():
            path = new_directory(recovery_path(self._directory.location()))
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
    """Its path is fixed only when it is claimed, since the grid may move while the learner starts."""

    def __init__(self, grid: GridDirectory, name: str) -> None:
        super().__init__(grid.path / name)
        self._grid, self._name = grid, name
        self.written_summary: Summary = {}  # a summary on disk could be another run's

    @property
    def resuming_command(self) -> str:
        return self._grid.resuming_command

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self._lay_out(self._grid.cell_path(self._name))
        except OSError as error:
            raise InputError(f"The grid's directory is gone, and no other can be made: {error}.") from None
        with super().claimed():
            yield

    def recover(self) -> None:
        """If the whole grid was deleted, the cell keeps its name in the grid's new directory."""
        if self._lock and self._lock.is_lost():
            path = self._grid.cell_path(self._name)
            is_in_grid = self._lock.directory.location().parent == path.parent.resolve()
            self._lock.recover(None if is_in_grid else path)

    def end(self, summary: Summary) -> None:
        super().end(summary)
        self.written_summary = self.summary()


def train_grid(grid: Grid) -> int:
    """Returns the exit status."""
    for cell in grid.cells:
        with cell.named_in_errors():
            _require_trainable(cell)
    with contextlib.closing(GridDirectory(grid.directory)) as directory:
        return _train_all(grid.cells, directory)


def _train_all(cells: Sequence[Cell], directory: GridDirectory) -> int:
    summaries: list[Summary] = [{"status": "not run"} for _ in cells]
    try:
        with _watching_signals() as stop_signal:
            for number, cell in enumerate(cells):
                log.info("Run %d of %d: %s", number + 1, len(cells), cell.label)
                summaries[number] = {"status": "interrupted"}
                summaries[number] = _train(cell, directory)
                gc.collect()  # or a run's replay could still be held while the next fills its own
                if stopped_by := stop_signal():
                    break
    except KeyboardInterrupt:  # before a run has anything to save, or for the second time
        stopped_by = signal.SIGINT
    with contextlib.suppress(OSError):  # the terminal is gone
        print(_table(cells, summaries), flush=True)
        if directory.is_lost():
            log.warning("The grid's directory has been deleted, or moved to another disk.")
        else:
            print(f"\nTo compare them: distrl report {_shell_argument(str(directory.path))}", flush=True)
    if any(summary["status"] in ("interrupted", "not run") for summary in summaries):
        log.info("The grid is stopped. To resume it, use %s.", directory.resuming_command)
        return 128 + (stopped_by or signal.SIGINT)
    if failed := sum(summary["status"] != "finished" for summary in summaries):
        log.error(
            "%d of %d runs failed. To try them again, use %s.", failed, len(cells), directory.resuming_command
        )
        return RunError.exit_status
    return 0


def _require_trainable(cell: Cell) -> None:
    with contextlib.closing(Request(cell.given)) as request:
        RunDirectory(request.run_dir).require_writable()
        config = preview_start(request, has_local_actors=True).config
    require_launchable(config.actors, config.actor_metrics_port)
    if isinstance(config.record, str):
        raise InputError(
            f"every run would record to {config.record}. With record=true each has its own file."
        )


def _train(cell: Cell, grid: GridDirectory) -> Summary:
    directory = CellDirectory(grid, Path(cell.given.keys["run_dir"]).name)
    try:
        with training_progress() as display:
            return run_learner(
                _in_directory(cell, str(grid.path)).given,
                local_actors=True,
                started=time.monotonic(),
                display=display,
                directory=directory,
            ).summary
    except Interrupted as stopped:
        return stopped.run.summary
    except DistrlError as error:
        log.error("%s failed: %s", cell.label, error)
    except Exception:  # whatever the fault, the other cells may not have it
        log.error("%s failed:\n%s", cell.label, traceback.format_exc().rstrip())
    return directory.written_summary | {"status": "failed"}


@contextlib.contextmanager
def _watching_signals() -> Iterator[Callable[[], int | None]]:
    """Yields a function that returns a stop signal that has arrived, if any.

    A run installs its own handlers, and does not report a signal that comes as it finishes or fails.
    """

    def stop_signal() -> int | None:
        with contextlib.suppress(BlockingIOError):
            while numbers := reader.recv(4096):
                if stops := set(stop_signals()).intersection(numbers):
                    return stops.pop()
        return None

    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield stop_signal
        finally:
            signal.set_wakeup_fd(before)


def _table(cells: Sequence[Cell], summaries: Sequence[Summary]) -> str:
    columns = [["run", *(printable(cell.label) for cell in cells)]]
    for key, (heading, form) in _COLUMNS.items():
        values = [summary.get(key) for summary in summaries]
        if any(value is not None for value in values):
            columns.append([heading, *("-" if value is None else form(value) for value in values)])
    aligned = [
        [(text.ljust if index < 2 else text.rjust)(max(map(len, column))) for text in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))


def _shell_argument(path: str) -> str:
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def choose_grid_directory(grid: Grid) -> Grid:
    """A grid without a `run_dir` gets a new directory once its code or its `init_from` has changed."""

    @functools.cache
    def request(number: int) -> Request:
        with (
            grid.cells[number].named_in_errors(),
            contextlib.closing(Request(grid.cells[number].given)) as one,
        ):
            return one

    def has_changed(directory: str) -> bool | None:
        found = (stored_run(_in_directory(cell, directory).given.keys["run_dir"]) for cell in grid.cells)
        changes = [request(number).changes(stored) for number, stored in enumerate(found) if stored]
        return any(changes) if changes else None

    if not grid.has_default_directory:
        return grid
    takes_newest = grid.cells[0].given.keys.get("resume_changed") is True
    directory = choose_directory(str(grid.directory), takes_newest, has_changed)
    return replace(
        grid, directory=Path(directory), cells=[_in_directory(cell, directory) for cell in grid.cells]
    )


def _in_directory(cell: Cell, directory: str) -> Cell:
    run_dir = str(Path(directory, Path(cell.given.keys["run_dir"]).name))
    return replace(cell, given=replace(cell.given, keys=cell.given.keys | {"run_dir": run_dir}))
