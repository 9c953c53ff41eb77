"""`distrl train` on a grid: checks every cell, trains them in turn, and sums them up."""

import contextlib
import gc
import logging
import shlex
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.actor.launcher import require_launchable
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.cli.display import live_display
from distrl.cli.grid_directory import moved
from distrl.cli.grid_hold import CellDirectory, GridHold
from distrl.config.grid import Cell, Grid
from distrl.core.errors import DistrlError, InputError, RunError
from distrl.core.printing import printable, significant
from distrl.core.signals import stop_signals
from distrl.learner.outcome import Interrupted
from distrl.learner.resuming import foreseen
from distrl.learner.startup import run_learner

log = logging.getLogger(__name__)

Summary = dict[str, Any]

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {  # a summary's key: its heading and format
    "status": ("status", str),
    "env_steps": ("steps", "{:,}".format),
    "mean_return": ("return", significant),
    "eval_return": ("evaluation", significant),
    "eval_score": ("score", "{:.2f}".format),
    "wall_seconds": ("seconds", "{:,.1f}".format),
}


def train_grid(grid: Grid) -> int:
    """Returns the exit status."""
    for cell in grid.cells:
        with cell.named_in_errors():
            _require_trainable(cell)
    with contextlib.closing(GridHold(grid.directory)) as hold:
        return _train_all(grid.cells, hold)


def _train_all(cells: Sequence[Cell], hold: GridHold) -> int:
    summaries: list[Summary] = [{"status": "not run"} for _ in cells]
    try:
        with _noting_signals() as stop_signal:
            for number, cell in enumerate(cells):
                log.info("Run %d of %d: %s", number + 1, len(cells), cell.label)
                summaries[number] = {"status": "interrupted"}
                summaries[number] = _train(cell, hold)
                gc.collect()  # or a run's replay could still be held while the next fills its own
                if stopped_by := stop_signal():
                    break
    except KeyboardInterrupt:  # before a run has anything to save, or for the second time
        stopped_by = signal.SIGINT
    with contextlib.suppress(OSError):  # the terminal is gone
        print(_table(cells, summaries), flush=True)
        if hold.is_lost():
            log.warning("The grid's directory has been deleted, or moved to another disk.")
        else:
            print(f"\nTo compare them: distrl report {_as_argument(str(hold.path))}", flush=True)
    if any(summary["status"] in ("interrupted", "not run") for summary in summaries):
        log.info("The grid is stopped. To resume it, use %s.", hold.resuming_command)
        return 128 + (stopped_by or signal.SIGINT)
    if failed := sum(summary["status"] != "finished" for summary in summaries):
        log.error(
            "%d of %d runs failed. To try them again, use %s.", failed, len(cells), hold.resuming_command
        )
        return RunError.exit_status
    return 0


def _require_trainable(cell: Cell) -> None:
    request = Request(cell.given)
    RunDirectory(request.run_dir).require_writable()
    config = foreseen(request, has_local_actors=True).config
    require_launchable(config.actors, config.actor_metrics_port)
    if isinstance(config.record, str):
        raise InputError(
            f"every run would record to {config.record}. With record=true each has its own file."
        )


def _train(cell: Cell, hold: GridHold) -> Summary:
    directory = CellDirectory(hold, Path(cell.given.keys["run_dir"]).name)
    try:
        with live_display() as display:
            return run_learner(
                moved(cell, str(hold.path)).given,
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
    return directory.own_summary | {"status": "failed"}


@contextlib.contextmanager
def _noting_signals() -> Iterator[Callable[[], int | None]]:
    """A run takes the signals itself, and keeps quiet about one that comes as it finishes or fails."""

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
        [(text.ljust if place < 2 else text.rjust)(max(map(len, column))) for text in column]
        for place, column in enumerate(columns)
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))


def _as_argument(path: str) -> str:
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
