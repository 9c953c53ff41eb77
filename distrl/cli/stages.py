"""The progress of work that comes in stages: a bar on a terminal, and a line now and then in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from distrl.ope.api import Stages

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0


@contextlib.contextmanager
def shown_stages() -> Iterator[Stages]:
    if not sys.stderr.isatty():
        yield _lines
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        BarColumn(24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("Starting", total=None)

        def stage(name: str) -> Callable[[float], None]:
            progress.reset(task, total=1, description=name)
            return lambda share: progress.update(task, completed=share)

        yield stage


def _lines(name: str) -> Callable[[float], None]:
    shown_at = time.monotonic()

    def advance(share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LINE_SECONDS:
            shown_at = time.monotonic()
            log.info("%s: %.0f%%", name, 100 * share)

    return advance
