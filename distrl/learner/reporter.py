"""Sends the learner's metrics to Prometheus and the display, and as rows to the logs and the callback."""

import inspect
import json
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.live_directory import restore_deleted, writing_to
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config
from distrl.core.errors import InputError
from distrl.core.printing import ThrottledWarnings
from distrl.learner.distributed.rank_info import RankInfo
from distrl.learner.resident import ResidentActor
from distrl.learner.server import ActorServer
from distrl.learner.state import PendingUpdates
from distrl.ope.background import BackgroundOPE
from distrl.telemetry.catalog import LEARNER_METRICS, MetricValues, algorithm_metrics, labelled
from distrl.telemetry.logs import ROW_FORMAT, JsonLines, TensorBoard, sample_rows
from distrl.telemetry.prometheus import Exporter

log = logging.getLogger(__name__)

Display = Callable[[Config, MetricValues], None]

# A row is due after this long, or after this share of the run, so that short runs get a curve too.
_ROW_SECONDS = 1.0
_ROW_SHARE = 0.01
_RESTORED_ROWS = 1000  # that TensorBoard gets again, if its files were deleted


def open_exporter(config: Config, rank_info: RankInfo) -> Exporter:
    catalog = LEARNER_METRICS | (own := algorithm_metrics(ALGORITHMS[config.algorithm].metrics))
    if len(config.policies) > 1:
        catalog |= {
            f"{name}_by_policy": one._replace(label="policy") for name, one in own.items() if not one.label
        }
    port = config.metrics_port and rank_info.port(config.metrics_port, "metrics_port")
    exporter = Exporter(catalog, config.metrics_host, port)
    exporter.metric_values = rank_metric_values(rank_info)
    return exporter


def rank_metric_values(rank_info: RankInfo) -> MetricValues:
    return {"learner_rank": rank_info.rank, "learner_ranks": rank_info.size}


class Callback:
    """The user's function, which gets each row. Its exception is kept in `error` until the run is saved."""

    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        if not _takes_a_row(function):
            raise InputError(
                "callback should be a plain function of one argument, the row of metrics, such as "
                "callback=lambda row: row['env_steps'] > 10_000. Returning True stops the run."
            )
        self._function = function
        self.returned_true = False
        self.error: BaseException | None = None

    def write(self, row: MetricValues) -> None:
        if self.error is not None:
            return
        try:
            answer = self._function(json.loads(json.dumps({"format": ROW_FORMAT, **row})))
        except (Exception, SystemExit) as error:
            self.error = error
            return
        # Not just anything true: `lambda row: file.write(...)` returns a count.
        if isinstance(answer, bool | np.bool_) and answer and not self.returned_true:
            log.info("The callback returned True, which stops the run.")
            self.returned_true = True


class Reporter:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        pending: PendingUpdates,
        actors: ActorServer | ResidentActor,
        exporter: Exporter,
        display: Display | None,
        callback: Callback | None,
        directory: RunDirectory | None,
        ope: BackgroundOPE | None,
        more_metric_values: Callable[[], MetricValues],
    ) -> None:
        """Only rank 0 has a `directory` to write rows to, and estimates from logs (`ope`)."""
        self._config, self._progress, self._pending, self._actors = config, progress, pending, actors
        self._exporter, self._display, self._callback = exporter, display, callback
        self._directory, self._ope, self._more_metric_values = directory, ope, more_metric_values
        self._lost_rows = ThrottledWarnings(log)
        self._latest: MetricValues = {}
        self.began_at: float | None = None  # when the work on this start's first batch began
        self._idle_at = time.monotonic()
        self._row_at: float | None = None
        self._row_steps = progress.env_steps
        self._rows = JsonLines(directory.metrics, progress.env_steps) if directory else None
        self._board: TensorBoard | None = None
        if directory and config.tensorboard:
            self._board = TensorBoard(directory.tensorboard, progress.env_steps)
        self._logs: list[JsonLines | TensorBoard] = [one for one in (self._rows, self._board) if one]

    @property
    def wants_stop(self) -> bool:
        """Whether the callback has asked to stop the run, which leaves time for a final evaluation."""
        return bool(self._callback and self._callback.returned_true and self._callback.error is None)

    def report(self, last: bool = False) -> None:
        """Updates the live metrics, and writes a row if one is due."""
        now, steps = time.monotonic(), self._progress.env_steps - self._row_steps
        if not steps:
            self._idle_at = now
        # A rank without actors gives no credit, though it trains on the others' fragments.
        self.began_at = self.began_at or self._actors.first_credit_at or (self._idle_at if steps else None)
        seconds = now - (self._row_at or self.began_at or now)
        due = steps > 0 and (last or seconds >= _ROW_SECONDS or steps >= _ROW_SHARE * self._config.steps)
        if due:
            self._pending.read()
            self._latest |= self._actors.stats.info_means()
            self._latest["steps_per_second"] = steps / max(seconds, 1e-9)
            self._row_at, self._row_steps = now, self._progress.env_steps
        estimates = self._ope.poll() if self._ope else {}
        self._latest |= estimates
        values = self._exporter.metric_values = self._metric_values()
        if due or estimates:
            self._write(values)
        if self._display:
            self._display(self._config, values)

    def show(self) -> None:
        """Updates only the live metrics, so that the next row has the evaluation that the run waits for."""
        values = self._exporter.metric_values = self._metric_values()
        if self._display:
            self._display(self._config, values)

    def restore(self) -> None:
        """Writes the rows that wait for disk space, and all of them if their file has been deleted."""
        assert self._directory
        assert self._rows
        with writing_to(self._directory.metrics) as path:
            if restore_deleted(self._rows.file, path):
                self._rows.reopen()
            self._rows.flush()
        if self._board and self._board.is_gone():
            with writing_to(self._directory.tensorboard):
                self._board.rewrite(sample_rows(path, _RESTORED_ROWS).rows)

    def close(self) -> None:
        for row_log in self._logs:
            row_log.close()

    def _metric_values(self) -> MetricValues:
        names = ("env_steps", "updates", "episodes", "run_seconds", "mean_return", "mean_episode_length")
        return {
            **{name: getattr(self._progress, name) for name in names},
            "success_rate": self._progress.success_rate,
            **{
                f"mean_return_by_policy/{name}": one
                for name, one in self._progress.mean_return_by_policy.items()
            },
            **({"rating": self._progress.rating} if self._config.self_play else {}),
            "policy_version": self._progress.version,
            "target_steps": self._config.steps,
            **self._more_metric_values(),
            **self._pending.latest,
            **self._latest,
            **self._actors.metric_values(),
            **labelled("phase_seconds", self._pending.stopwatch.seconds),
        }

    def _write(self, row: MetricValues) -> None:
        for row_log in self._logs:
            try:
                row_log.write(row)
            except OSError as error:
                self._lost_rows.warn(f"Could not write metrics ({error.strerror}). The run goes on.")
        if self._callback:
            self._callback.write(row)


def _takes_a_row(function: Any) -> bool:
    if not callable(function) or inspect.iscoroutinefunction(function):
        return False
    try:
        inspect.signature(function).bind({})
    except ValueError:  # some built-ins have no signature
        return True
    except TypeError:
        return False
    return True
