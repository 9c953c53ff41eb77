"""One environment's part of the page: its legend, its learning curves and its other metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from distrl.algorithms import ALGORITHMS
from distrl.core.printing import significant
from distrl.report.charts import Series, line_chart
from distrl.report.groups import RunGroup
from distrl.report.history import Clock
from distrl.report.markup import Content, Markup, tag
from distrl.telemetry.catalog import LEARNER_METRICS

COLOURS, DASHES = 8, 3
MAX_LINES = COLOURS * DASHES
MAX_CHARTS = 48

_RESULTS = {
    "mean_return": ("Training return", "Mean of each environment's last episodes, with exploration."),
    "eval_return": ("Evaluation return", "Of the noise-free policy."),
    "eval_score": ("Evaluation score", "The share of the points in a match."),
}
_OF_THE_RUN = (
    "eval_capped_return",
    "mean_episode_length",
    "steps_per_second",
    "policy_lag",
    "signal_reward",
    "ope_value",
    "env_info",
)
_BOOKKEEPING = ("format", "native_step", "replay_fill")
_OF_BANDS = (
    "A bold line is the mean of the runs that Results counts, and the band its 95% interval, as far as "
    "all of them reach. Thin lines are single runs."
)
_CLOCKS: tuple[Clock, ...] = ("env_steps", "run_seconds")


def environment_section(heading: str, groups: Sequence[RunGroup]) -> Markup:
    drawn = _best(groups)
    styled = [(group, f"k{n} c{n % COLOURS} d{n // COLOURS}") for n, group in enumerate(drawn)]
    results = [
        line_chart(title, caption, series, clock, is_large=True)
        for metric, (title, caption) in _RESULTS.items()
        for clock in _CLOCKS
        if (series := _series(styled, metric, clock))
    ]
    cut = f"These are the {len(drawn)} of its {len(groups)} groups that have the highest training return."
    return tag(
        "section",
        tag("h2", heading),
        tag("p", _OF_BANDS, class_="hint") if any(len(group.runs) > 1 for group in drawn) else None,
        tag("p", cut, class_="hint") if len(drawn) < len(groups) else None,
        tag("div", (_legend_entry(*one) for one in styled), class_="legend"),
        tag("div", results, class_="charts large") if results else tag("p", "No episode has ended yet."),
        _other_metrics(styled),
        class_="env",
    )


def _best(groups: Sequence[RunGroup]) -> list[RunGroup]:
    def rank(place: int) -> float:
        result = groups[place].final("mean_return")
        return -result.mean if result else float("inf")

    return [groups[place] for place in sorted(sorted(range(len(groups)), key=rank)[:MAX_LINES])]


def _legend_entry(group: RunGroup, style: str) -> Markup:
    sample = tag("svg", tag("path", d="M1 5h28", class_="mean"), width=30, height=10, aria_hidden="true")
    count = tag("small", f"{len(group.runs)} runs") if len(group.runs) > 1 else None
    box = tag("input", type="checkbox", checked="")
    return tag("label", box, sample, tag("span", group.name, " ", count), class_=style)


def _series(styled: Sequence[tuple[RunGroup, str]], metric: str, clock: Clock = "env_steps") -> list[Series]:
    series = []
    for group, style in styled:
        others = {run.name: curve for run in group.runs if (curve := run.history.curve(metric, clock))}
        averaged = {run.name: others.pop(run.name) for run in group.counted if run.name in others}
        if averaged or others:
            end = max(run.history.last(clock) or 0.0 for run in group.runs)
            series.append(Series(group.name, style, averaged, others, end))
    return series


def _other_metrics(styled: Sequence[tuple[RunGroup, str]]) -> Content:
    # Algorithms share a chart only where they mean the same by a name.
    sharing: dict[tuple[str, str], list[tuple[RunGroup, str]]] = defaultdict(list)
    for group, style in styled:
        for metric in _metrics(group):
            sharing[metric].append((group, style))
    charts: dict[bool, list[Markup]] = {False: [], True: []}
    constant = []
    for name, meaning in sorted(sharing, key=lambda metric: _place(metric[0]))[:MAX_CHARTS]:
        series = _series(sharing[name, meaning], name)
        ends = {end for one in series for curve in one.curves() for end in (curve.y.min(), curve.y.max())}
        if len(ends) == 1:
            constant.append(f"{name} = {significant(ends.pop())}")
        elif ends:
            chart = line_chart(name, meaning, series, "env_steps", is_large=False)
            charts[name.partition("/")[0] in _OF_THE_RUN].append(chart)
    return [
        *(
            (tag("h3", heading), tag("div", charts[is_of_the_run], class_="charts"))
            for is_of_the_run, heading in ((False, "Losses and updates"), (True, "Episodes and throughput"))
            if charts[is_of_the_run]
        ),
        tag("p", "Constant throughout: ", ", ".join(constant), ".", class_="hint") if constant else None,
        tag("p", f"Only the first {MAX_CHARTS} metrics are drawn.", class_="hint")
        if len(sharing) > MAX_CHARTS
        else None,
    ]


def _metrics(group: RunGroup) -> Iterator[tuple[str, str]]:
    """Each with its meaning. What the runtime does not declare is the algorithm's."""
    algorithm = ALGORITHMS.get(group.keys.get("algorithm", ""))  # unlike [], this imports no user's module
    meanings = {
        name.partition("/")[0]: text for name, text in (algorithm.metrics if algorithm else {}).items()
    }
    for name in dict.fromkeys(name for run in group.runs for name in run.history.names):
        stem = name.partition("/")[0]
        if stem in _OF_THE_RUN:
            yield name, LEARNER_METRICS[stem].meaning
        elif stem not in LEARNER_METRICS and stem not in _BOOKKEEPING:
            yield name, meanings.get(stem, "")


def _place(name: str) -> tuple[int, str]:
    stem = name.partition("/")[0]
    return (_OF_THE_RUN.index(stem) if stem in _OF_THE_RUN else -2 if stem.endswith("loss") else -1), name
