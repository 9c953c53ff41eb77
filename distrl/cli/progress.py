"""Shows progress on stderr: a live bar on a terminal, and otherwise a line every few seconds."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from distrl.core.printing import percent, significant

if TYPE_CHECKING:
    from distrl.config.schema import Config
    from distrl.learner.reporter import Display
    from distrl.ope.api import Stages
    from distrl.telemetry.catalog import MetricValues

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.2


class _TrainingLines:
    def __init__(self) -> None:
        self._shown_at = time.monotonic()
        self._shown_steps: float | None = None

    def __call__(self, config: "Config", values: "MetricValues") -> None:
        if time.monotonic() - self._shown_at >= _LINE_SECONDS and values["env_steps"] != self._shown_steps:
            self._shown_at, self._shown_steps = time.monotonic(), values["env_steps"]
            log.info("%s", _describe(config, values))


@contextlib.contextmanager
def training_progress() -> Iterator["Display"]:
    if not sys.stderr.isatty():
        yield _TrainingLines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(16), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
    task, shown_at = bar.add_task("starting", total=None), 0.0

    def show(config: "Config", values: "MetricValues") -> None:
        nonlocal shown_at
        bar.update(
            task, total=config.steps, completed=values["env_steps"], description=_describe(config, values)
        )
        if time.monotonic() - shown_at >= _BAR_SECONDS:
            shown_at = time.monotonic()
            with contextlib.suppress(OSError):  # the terminal is gone, and the run is about to be saved
                bar.start()
                bar.refresh()

    try:
        yield show
    finally:
        if bar.live.is_started:
            with contextlib.suppress(OSError):
                bar.stop()


def _describe(config: "Config", values: "MetricValues") -> str:
    result = "return -" if values["mean_return"] is None else f"return {significant(values['mean_return'])}"
    if values.get("eval_score") is not None:
        result = f"score {values['eval_score']:.2f}"
    if (rating := values.get("rating")) is not None:
        result = f"rating {rating:z,.0f}" + f"  {result}" * result.startswith("score")
    if (success_rate := values.get("success_rate")) is not None:
        result += f"  success {percent(success_rate)}"
    actors = f"actors {values['actors_connected']}"
    if (values.get("learner_ranks") or 1) > 1:  # a rank knows only its own
        actors += f" on this rank of {values['learner_ranks']}"
    return (
        f"{values['env_steps']:,}/{config.steps:,}  {result}  "
        f"{significant(values.get('steps_per_second') or 0, 2)}/s  {actors}"
    )


@contextlib.contextmanager
def stage_progress() -> Iterator["Stages"]:
    """For work in named stages, each of which reports the share that it has done."""
    if not sys.stderr.isatty():
        yield _stage_lines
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


def _stage_lines(name: str) -> Callable[[float], None]:
    shown_at = time.monotonic()

    def advance(share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LINE_SECONDS:
            shown_at = time.monotonic()
            log.info("%s: %.0f%%", name, 100 * share)

    return advance
