"""Turns a run's rows of metrics into curves."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from distrl.core.specs import Array
from distrl.report.statistics import Curve
from distrl.telemetry.catalog import MetricValues

XMetric = Literal["env_steps", "run_seconds"]

MAX_METRICS = 256
MAX_VALUE = 1e100  # a greater number counts as infinite, so that no square overflows


class History:
    def __init__(self, rows: Sequence[MetricValues]) -> None:
        rows = _without_lost_work(rows)
        self.names = list(dict.fromkeys(itertools.chain(["env_steps"], *rows)))[:MAX_METRICS]
        table = np.array([list(map(row.get, self.names)) for row in rows], float)  # None becomes NaN
        table = table.reshape(len(rows), len(self.names))
        table[~(np.abs(table) < MAX_VALUE)] = np.nan
        self._columns: dict[str, Array] = dict(zip(self.names, table.T, strict=True))
        self.not_finite = [
            name
            for name, column in self._columns.items()
            if any(name in rows[row] for row in np.flatnonzero(np.isnan(column)))
        ]

    def __len__(self) -> int:
        return len(self._columns["env_steps"])

    def last(self, name: str) -> float | None:
        column = self._column(name)
        finite = column[~np.isnan(column)]
        return float(finite[-1]) if len(finite) else None

    def curve(self, name: str, x_metric: XMetric = "env_steps") -> Curve | None:
        """The metric's finite values, or None if it has none."""
        x, y = np.fmax.accumulate(self._column(x_metric)), self._column(name)
        # Rows repeat the latest evaluation or estimate. Each is drawn once, at the x of its policy.
        if name.startswith("eval_"):
            x, y = self._where_measured(x, y, "eval_version", "policy_version")
        elif name.startswith("ope_"):
            x, y = self._where_measured(x, y, "ope_env_steps", "env_steps")
        known = ~np.isnan(x + y)
        return Curve(x[known], y[known]) if known.any() else None

    def seconds_by_phase(self, metric: str) -> dict[str, float]:
        """Totals over the whole run, although these counters restart from zero at each resume."""
        names = [name for name in self.names if name.startswith(f"{metric}/")]
        if not names:
            return {}
        seconds = np.array([self._columns[name] for name in names])  # [phase, row]
        seconds = np.nan_to_num(seconds[:, ~np.isnan(seconds).all(0)]).clip(min=0)
        is_last_before_restart = (np.diff(seconds, append=-1) < 0).any(0)
        totals = seconds[:, is_last_before_restart].sum(1).tolist()
        return {name.partition("/")[2]: total for name, total in zip(names, totals, strict=True)}

    def _where_measured(self, x: Array, y: Array, stamp: str, counter: str) -> Curve:
        """The metric `stamp` gives the value that the metric `counter` had when each y was measured."""
        stamps, counts = self._column(stamp), self._column(counter)
        has_count, has_stamp = ~np.isnan(counts + x), ~np.isnan(stamps + y)
        if not (has_count.any() and has_stamp.any()):
            return Curve(x, y)
        distinct, rows = np.unique(stamps[has_stamp], return_index=True)
        measured_at = np.interp(distinct, np.append(0, counts[has_count]), np.append(0, x[has_count]))
        return Curve(measured_at, y[has_stamp][rows])

    def _column(self, name: str) -> Array:
        return self._columns[name] if name in self._columns else np.full(len(self), np.nan)


def _without_lost_work(rows: Sequence[MetricValues]) -> list[MetricValues]:
    """Where the steps go back, the run resumed from a checkpoint. Drops the rows of the work it lost."""
    kept: list[MetricValues] = []
    least = MAX_VALUE
    for row in reversed(rows):
        if (steps := row["env_steps"]) is not None and 0 <= steps <= least:
            kept.append(row)
            least = steps
    return kept[::-1]
