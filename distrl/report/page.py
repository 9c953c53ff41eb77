"""The report: one HTML page that needs no other file, no network and no script."""

import itertools
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from distrl.report import tables
from distrl.report.curves import MAX_LINES, environment_section
from distrl.report.groups import RunGroup, group_seeds
from distrl.report.markup import Content, Markup, tag
from distrl.report.runs import MAX_ROWS, StoredRun

_OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="distrl">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_OF_SEEDS = (
    "Runs that differ only in seed form a group. Its figures are means of the latest values, over the "
    "runs that have finished or over all while none has. ± is the mean's 95% interval, by Student's t."
)
_OF_TIME = "The side that seldom waits sets the pace. Start-up is not counted, here or in the wall time."


def render(runs: Sequence[StoredRun]) -> str:
    groups = group_seeds(runs)
    by_env = [list(alike) for _, alike in itertools.groupby(groups, key=lambda group: group.env)]
    title = groups[0].env if len(by_env) == 1 else f"{len(by_env)} environments"
    count = "1 run" if len(runs) == 1 else f"{len(runs)} runs"
    if algorithms := ", ".join(sorted({one.keys["algorithm"] for one in groups if "algorithm" in one.keys})):
        count += f" of {algorithms}"
    has_seeds = len(groups) < len(runs)
    head = (
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"{title}: {count}"),
        tag("style", _style()),
    )
    body = tag(
        "body",
        tag("h1", title),
        _hint(f"{count}, as of {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"),
        _section("Results", _hint(_OF_SEEDS) if has_seeds else None, tables.results(groups), _notes(groups)),
        (environment_section("Learning curves" if len(by_env) == 1 else one[0].env, one) for one in by_env),
        _section("Where the time went", _hint(_OF_TIME), spent)
        if (spent := tables.time_spent(groups))
        else None,
        _section("Config", tables.configs(groups)),
        tag(
            "footer",
            f"Made by distrl report from up to {MAX_ROWS:,} evenly spaced rows of each run's metrics.",
        ),
    )
    return f"{_OPENING}{''.join(head)}{body}</html>\n"


def is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING.encode()
    except OSError:
        return False


def _section(heading: str, *content: Content) -> Markup:
    return tag("section", tag("h2", heading), content)


def _hint(text: str) -> Markup:
    return tag("p", text, class_="hint")


def _notes(groups: Sequence[RunGroup]) -> Content:
    runs = [run for group in groups for run in group.runs if run.notes]
    items = (tag("li", tag("b", run.name), ": ", " ".join(run.notes)) for run in runs)
    return tag("ul", items, class_="notes") if runs else None


def _style() -> Markup:
    """The legend's boxes hide a group's lines, and pointing at an entry dims the others."""
    legend = "".join(
        f".env:has(.k{n} input:not(:checked)) g.k{n}{{display:none}}"
        f".env:has(label.k{n}:hover :checked) g:not(.k{n}){{opacity:.12}}"
        for n in range(MAX_LINES)
    )
    return Markup(Path(__file__).with_name("page.css").read_text(encoding="utf-8") + legend)
