"""Shows a run in a notebook as a short table. IPython is used only if the process is already its kernel."""

import datetime
import html
import logging
import math
import multiprocessing
import sys
import time
from collections.abc import Mapping
from typing import Any

from distrl.core.printing import percent, printable, significant

_REFRESH_SECONDS = 1.0  # a kernel's server drops output that comes too fast


def run_table(directory: object, status: str, values: Mapping[str, Any]) -> dict[str, str]:
    """Returns the table by MIME type. `values` is a row of metrics, or a run's summary."""
    cells = {"Status": printable(status), **_figures(values)}
    name = printable(str(directory))
    headings = "".join(f"<th>{heading}</th>" for heading in cells)
    texts = "".join(f"<td>{html.escape(text)}</td>" for text in cells.values())
    return {
        "text/plain": f"{name}\n" + ", ".join(f"{key.lower()} {text}" for key, text in cells.items()),
        # Inside `code`, a notebook does not take dollar signs for a formula.
        "text/html": f'<div><code>{html.escape(name)}</code><table style="white-space: nowrap">'
        f"<thead><tr>{headings}</tr></thead><tbody><tr>{texts}</tr></tbody></table></div>",
    }


def _figures(values: Mapping[str, Any]) -> dict[str, str]:
    """Leaves out what is unknown. A stored summary may hold anything, so only numbers are read."""
    known = {name: one for name, one in values.items() if isinstance(one, int | float) and abs(one) < 1e100}
    figures = {}
    if "env_steps" in known:
        target = f" of {known['target_steps']:,.0f}" if "target_steps" in known else ""
        figures["Steps"] = f"{known['env_steps']:,.0f}{target}"
    for name, heading, form in (
        ("mean_return", "Return", significant),
        ("rating", "Rating", "{:z,.0f}".format),
        ("success_rate", "Success", percent),
        ("eval_return", "Eval return", significant),
        ("eval_success_rate", "Eval success", percent),
        ("eval_score", "Eval score", "{:.2f}".format),
        ("episodes", "Episodes", "{:,.0f}".format),
        ("steps_per_second", "Steps/s", lambda rate: significant(rate, 2)),
        ("run_seconds", "Time", _duration),
        ("wall_seconds", "Time", _duration),
    ):
        if name in known:
            figures[heading] = form(known[name])
    return figures


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(abs(seconds), 1e12))))


class LiveTable:
    """One output of the current cell, which another thread may update. Outside a notebook it shows nothing.

    Setting the logger `distrl` to a level above INFO hides it, as it does the other reports of progress.
    """

    def __init__(self) -> None:
        self._directory: object = ""
        self._values: Mapping[str, Any] = {}
        self._status, self._shown_at = "starting", -math.inf
        self._output: Any = None
        ipython = sys.modules.get("IPython")
        # A forked worker inherits the shell, but cannot write to the notebook.
        is_kernel = (
            ipython and hasattr(ipython.get_ipython(), "kernel") and not multiprocessing.parent_process()
        )
        if ipython and is_kernel and logging.getLogger("distrl").level <= logging.INFO:
            self._output = ipython.display.display(self.contents(), raw=True, display_id=True)

    def contents(self) -> dict[str, str]:
        return run_table(self._directory, self._status, self._values)

    def update(self, directory: object, row: Mapping[str, Any]) -> None:
        self._directory, self._values, self._status = directory, row, "training"
        if self._output and time.monotonic() - self._shown_at >= _REFRESH_SECONDS:
            self._show()

    def finish(self, directory: object, summary: Mapping[str, Any]) -> None:
        self._directory, self._values, self._status = directory, summary, str(summary.get("status"))
        self._show()

    def fail(self, error: BaseException) -> None:
        """Keeps the last figures."""
        self._status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self._show()

    def _show(self) -> None:
        if self._output:
            self._shown_at = time.monotonic()
            self._output.update(self.contents(), raw=True)
