"""Training progress: a live bar on a terminal, and a line now and then in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from distrl.config.schema import Config
from distrl.core.printing import significant
from distrl.learner.reporter import Display
from distrl.telemetry.catalog import Figures

log = logging.getLogger(__name__)


class _Lines:
    _SECONDS = 10.0

    def __init__(self) -> None:
        self._shown_at = time.monotonic()
        self._shown_steps: float | None = None

    def __call__(self, config: Config, figures: Figures) -> None:
        if time.monotonic() - self._shown_at >= self._SECONDS and figures["env_steps"] != self._shown_steps:
            self._shown_at, self._shown_steps = time.monotonic(), figures["env_steps"]
            log.info("%s", _describe(config, figures))


class _Bar:
    _SECONDS = 0.2

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        columns = BarColumn(16), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
        console = Console(stderr=True, soft_wrap=True)
        self.progress = Progress(
            *columns, console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )
        self._task = self.progress.add_task("starting", total=None)
        self._shown_at = 0.0

    def __call__(self, config: Config, figures: Figures) -> None:
        description = _describe(config, figures)
        self.progress.update(
            self._task, total=config.steps, completed=figures["env_steps"], description=description
        )
        if time.monotonic() - self._shown_at >= self._SECONDS:
            self._shown_at = time.monotonic()
            with contextlib.suppress(OSError):  # the terminal is gone, and the run is about to be saved
                self.progress.start()
                self.progress.refresh()


@contextlib.contextmanager
def live_display() -> Iterator[Display]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    bar = _Bar()
    try:
        yield bar
    finally:
        if bar.progress.live.is_started:
            with contextlib.suppress(OSError):
                bar.progress.stop()


def _describe(config: Config, figures: Figures) -> str:
    result = "return -" if figures["mean_return"] is None else f"return {significant(figures['mean_return'])}"
    if figures.get("eval_score") is not None:
        result = f"score {figures['eval_score']:.2f}"
    actors = f"actors {figures['actors_connected']}"
    if (figures.get("learner_ranks") or 1) > 1:  # a rank knows only its own
        actors += f" on this rank of {figures['learner_ranks']}"
    return (
        f"{figures['env_steps']:,}/{config.steps:,}  {result}  "
        f"{significant(figures.get('steps_per_second') or 0, 2)}/s  {actors}"
    )
