"""`distrl report`."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.process import default_to_one_thread
from distrl.core.errors import InputError

log = logging.getLogger(__name__)

_DEFAULT_OUT = "report.html"


def report(
    run_dirs: Annotated[
        list[str], typer.Argument(metavar="RUN_DIR ...", help="Runs, or directories that have runs in them.")
    ],
    out: Annotated[
        str | None, typer.Option(metavar="FILE.html", help=f"Where to write it. [default: {_DEFAULT_OUT}]")
    ] = None,
) -> None:
    """Write one HTML page with the learning curves, losses and configs of runs."""
    default_to_one_thread()
    path = Path(os.path.expanduser(_DEFAULT_OUT if out is None else out))
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):
        raise InputError(f"--out is '{path}', but should be a file whose name ends in .html.")
    from distrl.checkpoint.atomic import write_atomically
    from distrl.report.runs import read_runs

    runs = read_runs(run_dirs)
    from distrl.report.page import is_report, render  # after the runs are found, since matplotlib is slow

    if out is None and os.path.exists(path) and not is_report(path):
        raise InputError(f"{path} exists, and is not a distrl report. Name the file to write with --out.")
    page = render(runs).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    if noted := sum(bool(run.notes) for run in runs):
        log.warning("Data is missing from %d of the runs. See the notes under the results.", noted)
    print(f"Wrote {path}, with {len(runs)} {'run' if len(runs) == 1 else 'runs'}.")
