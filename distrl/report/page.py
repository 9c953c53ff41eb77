"""Renders page.html.jinja into the report: one HTML file that needs no network and no script."""

import itertools
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

from distrl.core.printing import significant
from distrl.report.charts import MAX_CHARTS, MAX_GROUPS, EnvironmentCharts, returns_by_policy
from distrl.report.groups import differing_keys, group_seeds
from distrl.report.runs import MAX_ROWS, StoredRun
from distrl.report.svg import chart_style, display_text

MAX_KEYS = 100
_OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="distrl">'
_RESULTS = {
    "mean_return": "Training return",
    "rating": "Rating",
    "success_rate": "Training success",
    "eval_return": "Evaluation return",
    "eval_success_rate": "Evaluation success",
    "eval_score": "Score",
}


def render(runs: Sequence[StoredRun]) -> str:
    groups = group_seeds(runs)
    with chart_style():
        by_env = itertools.groupby(groups, key=lambda group: group.env)
        environments = [EnvironmentCharts(list(alike)) for _, alike in by_env]
    differing = differing_keys(groups)
    shared = {key: value for group in groups for key, value in group.keys.items() if key not in differing}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("distrl.report", "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else display_text(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"significant": significant, "duration": _duration}
    templates.globals |= {"MAX_CHARTS": MAX_CHARTS, "MAX_GROUPS": MAX_GROUPS, "MAX_ROWS": MAX_ROWS}
    return _OPENING + templates.get_template("page.html.jinja").render(
        now=datetime.now().astimezone(),
        groups=groups,
        runs=[run for group in groups for run in group.runs],
        algorithms=sorted({group.keys["algorithm"] for group in groups if "algorithm" in group.keys}),
        results={
            metric: heading
            for metric, heading in (_RESULTS | returns_by_policy(groups)).items()
            if any(run.final(metric) is not None for run in runs)
        },
        environments=environments,
        differing_keys=differing[:MAX_KEYS],
        shared_keys=list(shared.items())[: 10 * MAX_KEYS],
    )


def is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING.encode()
    except OSError:
        return False


def _duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60:02} min"
