"""The page's tables: results, where the time went, and configs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from distrl.core.printing import significant
from distrl.report.groups import RunGroup, differing_keys
from distrl.report.markup import Content, Markup, tag
from distrl.report.numbers import duration
from distrl.report.runs import StoredRun
from distrl.report.statistics import Estimate

MAX_KEYS = 100
_OPEN_UP_TO = 12  # runs; of more, the table of each run starts folded
_RESULTS = {"mean_return": "Training return", "eval_return": "Evaluation return", "eval_score": "Score"}
_WHO = {  # the heading, and each phase's colour
    "phase_seconds": ("Learner", {"update": 0, "publish": 1, "report": 3, "wait": None}),
    "fleet_phase_seconds": ("Actors", {"policy": 0, "env": 2, "send": 1, "evaluate": 3, "wait": None}),
}


def results(groups: Sequence[RunGroup]) -> Content:
    runs = [run for group in groups for run in group.runs]
    shown = {
        name: text for name, text in _RESULTS.items() if any(run.final(name) is not None for run in runs)
    }
    headings = [*shown.values(), "Steps", "Wall time", "Steps/s"]

    def numbers(final: Callable[[str], Estimate | None], count: int) -> Iterator[Markup]:
        steps, seconds = (one and one.mean for one in map(final, ("env_steps", "run_seconds")))
        yield from (_number(_estimate(final(name), count)) for name in shown)
        yield _number(None if steps is None else f"{steps:,.0f}")
        yield _number(None if seconds is None else duration(seconds))
        yield _number(significant(steps / seconds, 2) if steps and seconds else None)

    def of_group(group: RunGroup) -> Content:
        return _heading(group, groups), _statuses(group.runs), numbers(group.final, len(group.runs))

    def of_run(group: RunGroup, run: StoredRun) -> Content:
        seed, final = str(run.config.get("seed", "-")), replace(group, runs=[run]).final
        return tag("th", run.name, scope="row"), _statuses([run]), _number(seed), numbers(final, 1)

    each = _table(
        ["Directory", "Status"], ["Seed", *headings], (of_run(g, run) for g in groups for run in g.runs)
    )
    if len(runs) == 1:
        return each
    return (
        _table(["RunGroup", "Runs"], headings, map(of_group, groups)),
        (_left_out(group, groups) for group in groups if len(group.counted) < len(group.runs)),
        tag(
            "details",
            tag("summary", "Each run"),
            each,
            open="" if len(groups) < len(runs) <= _OPEN_UP_TO else None,
        ),
    )


def time_spent(groups: Sequence[RunGroup]) -> Content:
    panels = []
    for metric, (who, colours) in _WHO.items():
        styles = {phase: "idle" if colour is None else f"c{colour}" for phase, colour in colours.items()}
        if bars := [bar for group in groups if (bar := _bar(group, groups, metric, styles))]:
            panels.append(tag("div", tag("h3", who), bars))
    return tag("div", panels, class_="charts large") if panels else None


def configs(groups: Sequence[RunGroup]) -> Content:
    differing = differing_keys(groups)
    keys = differing[:MAX_KEYS]
    known = [group for group in groups if group.keys]
    shared = [
        (tag("dt", key), tag("dd", value))
        for key, value in {key: value for group in known for key, value in group.keys.items()}.items()
        if key not in differing
    ]
    differences = (
        tag("p", "These runs differ only in seed.") if len(groups) == 1 < len(groups[0].runs) else None
    )
    if len(keys) > len(known):
        rows = ((tag("th", key, scope="row"), (_value(one, key) for one in known)) for key in keys)
        differences = _table(["Key", *(_name(group, groups) for group in known)], [], rows)
    elif keys:
        rows = ((_heading(one, groups), (_value(one, key) for key in keys)) for one in known)
        differences = _table(["RunGroup", *keys], [], rows)
    title = "The keys that are the same" if keys else "The keys"
    return differences, tag(
        "details", tag("summary", title), tag("dl", shared[: 10 * MAX_KEYS])
    ) if shared else None


def _bar(group: RunGroup, groups: Sequence[RunGroup], metric: str, styles: dict[str, str]) -> Markup | None:
    seconds: Counter[str] = Counter()
    for run in group.runs:
        seconds.update(run.history.seconds_by_phase(metric))
    if not (total := seconds.total()):
        return None
    phases = sorted((phase for phase in seconds if seconds[phase]), key=lambda phase: phase == "wait")
    parts = [(phase, seconds[phase] / total, styles.get(phase, "c7")) for phase in phases]
    return tag(
        "div",
        tag("div", _name(group, groups)),
        tag(
            "div",
            (tag("i", class_=style, style=f"flex:{share:.4f}") for _, share, style in parts),
            class_="bar",
        ),
        tag(
            "div",
            (
                tag("span", tag("i", class_=style), f"{phase} {_percent(share)}")
                for phase, share, style in parts
            ),
            class_="shares",
        ),
        class_="time",
    )


def _left_out(group: RunGroup, groups: Sequence[RunGroup]) -> Markup:
    counts = Counter(run.status for run in group.runs if run.status != "finished")
    causes = ", ".join(f"{count} {status}" for status, count in counts.items())
    text = f": the means leave out {counts.total()} of {len(group.runs)} runs ({causes}), and may flatter it."
    return tag("p", tag("b", _name(group, groups)), text)


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def _table(texts: Sequence[Content], numbers: Sequence[str], rows: Iterable[Content]) -> Markup:
    head = (tag("th", text) for text in texts), (tag("th", text, class_="number") for text in numbers)
    table = tag("table", tag("thead", tag("tr", head)), tag("tbody", (tag("tr", row) for row in rows)))
    return tag("div", table, class_="scroll", tabindex=0)


def _name(group: RunGroup, groups: Sequence[RunGroup]) -> Content:
    has_one_env = groups[0].env == groups[-1].env
    return group.name if has_one_env else (tag("span", group.env, class_="muted"), " ", group.name)


def _heading(group: RunGroup, groups: Sequence[RunGroup]) -> Markup:
    return tag("th", _name(group, groups), scope="row")


def _statuses(runs: Sequence[StoredRun]) -> Markup:
    counts = Counter(run.status for run in runs)
    texts = {status: f"{count} {status}" if len(runs) > 1 else status for status, count in counts.items()}
    return tag("td", ((tag("span", text, class_=f"status {status}"), " ") for status, text in texts.items()))


def _estimate(result: Estimate | None, runs: int) -> Content:
    if result is None:
        return None
    margin = None if result.margin is None else f" ± {significant(result.margin, like=result.mean)}"
    count = f" (n={result.runs})" if result.runs == runs else f" (n={result.runs} of {runs})"
    return significant(result.mean), tag("span", margin, count if runs > 1 else None, class_="muted")


def _number(content: Content) -> Markup:
    return tag("td", content or "-", class_="number")


def _value(group: RunGroup, key: str) -> Markup:
    return tag("td", group.keys.get(key, "-"), class_="value")
