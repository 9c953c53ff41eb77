"""A run's rows of metrics, as curves."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from distrl.core.specs import Array
from distrl.report.statistics import Curve
from distrl.telemetry.catalog import Figures

Clock = Literal["env_steps", "run_seconds"]

MAX_METRICS = 256
LARGEST = 1e100  # a greater number counts as infinite, so that no square overflows


class History:
    def __init__(self, rows: Sequence[Figures]) -> None:
        rows = _in_order(rows)
        self.names = list(dict.fromkeys(itertools.chain(["env_steps"], *rows)))[:MAX_METRICS]
        table = np.array([list(map(row.get, self.names)) for row in rows], float)  # None becomes NaN
        table = table.reshape(len(rows), len(self.names))
        table[~(np.abs(table) < LARGEST)] = np.nan
        self._columns: dict[str, Array] = dict(zip(self.names, table.T, strict=True))
        self._rows = len(rows)
        self.not_finite = [
            name
            for name, column in self._columns.items()
            if any(name in rows[row] for row in np.flatnonzero(np.isnan(column)))
        ]

    def __len__(self) -> int:
        return self._rows

    def last(self, name: str) -> float | None:
        known = self._known(name)
        return float(known[-1]) if len(known) else None

    def curve(self, name: str, clock: Clock = "env_steps") -> Curve | None:
        """Of the values that are finite. None if there is none."""
        x, y = np.fmax.accumulate(self._column(clock)), self._column(name)
        # Rows repeat the latest evaluation or estimate. Each is drawn once, where its policy was made.
        if name.startswith("eval_"):
            x, y = self._placed(x, y, "eval_version", "policy_version")
        elif name.startswith("ope_"):
            x, y = self._placed(x, y, "ope_env_steps", "env_steps")
        known = ~np.isnan(x + y)
        return Curve(x[known], y[known]) if known.any() else None

    def seconds_by_phase(self, metric: str) -> dict[str, float]:
        """Over all of a run's starts, although these counters begin at zero in each."""
        names = [name for name in self.names if name.startswith(f"{metric}/")]
        if not names:
            return {}
        seconds = np.array([self._columns[name] for name in names])  # [phase, row]
        seconds = np.nan_to_num(seconds[:, ~np.isnan(seconds).all(0)]).clip(min=0)
        ends_a_start = (np.diff(seconds, append=-1) < 0).any(0)
        totals = seconds[:, ends_a_start].sum(1).tolist()
        return {name.partition("/")[2]: total for name, total in zip(names, totals, strict=True)}

    def _placed(self, x: Array, y: Array, stamp: str, counter: str) -> Curve:
        """`stamp` tells at which value of `counter` each y was measured."""
        stamps, counts = self._column(stamp), self._column(counter)
        has_count, has_stamp = ~np.isnan(counts + x), ~np.isnan(stamps + y)
        if not (has_count.any() and has_stamp.any()):
            return Curve(x, y)
        distinct, rows = np.unique(stamps[has_stamp], return_index=True)
        places = np.interp(distinct, np.append(0, counts[has_count]), np.append(0, x[has_count]))
        return Curve(places, y[has_stamp][rows])

    def _column(self, name: str) -> Array:
        return self._columns[name] if name in self._columns else np.full(self._rows, np.nan)

    def _known(self, name: str) -> Array:
        column = self._column(name)
        known: Array = column[~np.isnan(column)]
        return known


def _in_order(rows: Sequence[Figures]) -> list[Figures]:
    """Where the steps go back, a run was resumed from an earlier checkpoint, and the later rows hold."""
    kept: list[Figures] = []
    least = LARGEST
    for row in reversed(rows):
        if (steps := row["env_steps"]) is not None and 0 <= steps <= least:
            kept.append(row)
            least = steps
    return kept[::-1]
