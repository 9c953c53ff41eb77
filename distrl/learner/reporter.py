"""Sends the learner's figures to Prometheus and the display as they change, and to the logs as rows."""

import logging
import time
from collections.abc import Callable

from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.progress import Progress
from distrl.checkpoint.upkeep import put_back, writing_to
from distrl.config.schema import Config
from distrl.core.printing import ThrottledWarnings
from distrl.learner.distributed.rank_info import RankInfo
from distrl.learner.pending import PendingUpdates
from distrl.learner.server import ActorServer
from distrl.ope.background import BackgroundOPE
from distrl.telemetry.catalog import LEARNER_METRICS, Figures, declared, labelled
from distrl.telemetry.logs import JsonLines, RowLog, TensorBoard, sample_rows
from distrl.telemetry.prometheus import Exporter

log = logging.getLogger(__name__)

Display = Callable[[Config, Figures], None]

# A row is due after this long, or after this share of the run, so that short runs get a curve too.
_ROW_SECONDS = 1.0
_ROW_SHARE = 0.01
_RESTORED_ROWS = 1000  # that TensorBoard gets again, if its files were deleted


def open_exporter(config: Config, place: RankInfo) -> Exporter:
    catalog = LEARNER_METRICS | declared(ALGORITHMS[config.algorithm].metrics)
    port = config.metrics_port and place.port(config.metrics_port, "metrics_port")
    exporter = Exporter(catalog, config.metrics_host, port)
    exporter.figures = rank_figures(place)
    return exporter


def rank_figures(place: RankInfo) -> Figures:
    return {"learner_rank": place.rank, "learner_ranks": place.size}


class Reporter:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        pending: PendingUpdates,
        actors: ActorServer,
        exporter: Exporter,
        display: Display | None,
        background_ope: BackgroundOPE | None,
        directory: RunDirectory | None,
        more_figures: Callable[[], Figures],
        callback: RowLog | None = None,
    ) -> None:
        self._more_figures, self._lost_rows = more_figures, ThrottledWarnings(log)
        self._config = config
        self._progress, self._pending = progress, pending
        self._actors = actors
        self._exporter = exporter
        self._display = display
        self._background_ope = background_ope
        self._latest: Figures = {}
        self.began_at: float | None = None  # when the work on this start's first batch began
        self._idle_at = time.monotonic()
        self._row_at: float | None = None
        self._row_steps = progress.env_steps
        self._directory = directory
        self._rows = JsonLines(directory.metrics, progress.env_steps) if directory else None
        self._board = (
            TensorBoard(directory.tensorboard, progress.env_steps)
            if directory and config.tensorboard
            else None
        )
        self._logs: list[RowLog] = [one for one in (self._rows, self._board, callback) if one]

    def report(self, last: bool = False) -> None:
        now, steps = time.monotonic(), self._progress.env_steps - self._row_steps
        if not steps:
            self._idle_at = now
        # A rank without actors gives no credit, though the others' train.
        self.began_at = self.began_at or self._actors.first_credit_at or (self._idle_at if steps else None)
        seconds = now - (self._row_at or self.began_at or now)
        due = steps > 0 and (last or seconds >= _ROW_SECONDS or steps >= _ROW_SHARE * self._config.steps)
        if due:
            self._pending.read()
            self._latest |= {
                "steps_per_second": steps / max(seconds, 1e-9),
                **self._actors.stats.info_means(),
            }
            self._row_at, self._row_steps = now, self._progress.env_steps
        estimates = self._background_ope.news() if self._background_ope else {}
        self._latest |= estimates
        figures = self._exporter.figures = self._figures()
        if due or estimates:
            self._write(figures)
        if self._display:
            self._display(self._config, figures)

    def show(self) -> None:
        """Writes no row, so that the one that is due will have the evaluation that the run waits for."""
        figures = self._exporter.figures = self._figures()
        if self._display:
            self._display(self._config, figures)

    def restore(self) -> None:
        """Writes the rows that wait for room, and all of them if their file has been deleted."""
        assert self._directory
        assert self._rows
        with writing_to(self._directory.metrics) as path:
            if put_back(self._rows.file, path):
                self._rows.reopen()
            self._rows.flush()
        if self._board and self._board.is_gone():
            with writing_to(self._directory.tensorboard):
                self._board.rewrite(sample_rows(path, _RESTORED_ROWS).rows)

    def close(self) -> None:
        for row_log in self._logs:
            row_log.close()

    def _figures(self) -> Figures:
        names = ("env_steps", "updates", "episodes", "run_seconds", "mean_return", "mean_episode_length")
        return {
            **{name: getattr(self._progress, name) for name in names},
            "policy_version": self._progress.version,
            "target_steps": self._config.steps,
            **self._more_figures(),
            **self._pending.latest,
            **self._latest,
            **self._actors.figures(),
            **labelled("phase_seconds", self._pending.stopwatch.seconds),
        }

    def _write(self, row: Figures) -> None:
        for row_log in self._logs:
            try:
                row_log.write(row)
            except OSError as error:
                self._lost_rows.warn(f"Could not write metrics ({error.strerror}). The run goes on.")
