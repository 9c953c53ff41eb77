"""Chooses the charts for one environment: its learning curves, and a small chart of each other metric."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from markupsafe import Markup

from distrl.algorithms import ALGORITHMS
from distrl.report.groups import RunGroup
from distrl.report.history import XMetric
from distrl.report.svg import Series, line_chart
from distrl.telemetry.catalog import LEARNER_METRICS

_COLOURS, _DASHES = 8, 3  # that page.css defines
MAX_GROUPS = _COLOURS * _DASHES
MAX_CHARTS = 48
_MAX_POLICIES = 8

_LEARNING_CURVES = {
    "mean_return": ("Training return", "Mean of each environment's last episodes, with exploration."),
    "rating": ("Rating", "The Elo rating against the pool of past versions. The first version has 0."),
    "success_rate": ("Training success", "The share of those episodes that were a success."),
    "eval_return": ("Evaluation return", "Return of the noise-free policy."),
    "eval_success_rate": ("Evaluation success", "The noise-free policy's share of successes."),
    "eval_score": ("Evaluation score", "The share of the points in a match."),
}
_BY_POLICY = "Mean of the last episodes of this policy's agents, with exploration."
_EPISODE_METRICS = (  # in the order of their charts
    "pool_score",
    "eval_capped_return",
    "mean_episode_length",
    "steps_per_second",
    "policy_lag",
    "signal_reward",
    "ope_value",
    "env_calls",
    "env_final_info",
    "env_info",
)
_NOT_DRAWN = ("format", "native_step", "replay_fill")

StyledGroups = Sequence[tuple[RunGroup, str]]  # each with its CSS classes


class Chart(NamedTuple):
    title: str
    caption: str
    svg: Markup


class EnvironmentCharts:
    def __init__(self, groups: Sequence[RunGroup]) -> None:
        self.groups = groups
        self.legend = [
            (group, f"k{n} c{n % _COLOURS} d{n // _COLOURS}") for n, group in enumerate(_best(groups))
        ]
        by_policy = {metric: (title, _BY_POLICY) for metric, title in returns_by_policy(groups).items()}
        self.learning_curves = [
            Chart(title, caption, line_chart(title, series, x_metric, is_large=True))
            for metric, (title, caption) in (_LEARNING_CURVES | by_policy).items()
            for x_metric in get_args(XMetric)
            if (series := _series(self.legend, metric, x_metric))
        ]
        self.losses: list[Chart] = []
        self.episodes: list[Chart] = []
        self.constants: list[tuple[str, float]] = []  # metrics that never change, and so get no chart
        metrics = _groups_by_metric(self.legend)
        self.has_more_metrics = len(metrics) > MAX_CHARTS
        for name, meaning in sorted(metrics, key=lambda metric: _chart_order(metric[0]))[:MAX_CHARTS]:
            self._add_metric(name, meaning, _series(metrics[name, meaning], name, "env_steps"))

    def _add_metric(self, name: str, meaning: str, series: Sequence[Series]) -> None:
        extremes = {y for one in series for curve in one.curves() for y in (curve.y.min(), curve.y.max())}
        if len(extremes) == 1:
            self.constants.append((name, extremes.pop()))
        elif extremes:
            charts = self.episodes if _stem(name) in _EPISODE_METRICS else self.losses
            charts.append(Chart(name, meaning, line_chart(name, series, "env_steps", is_large=False)))


def returns_by_policy(groups: Sequence[RunGroup]) -> dict[str, str]:
    """The metric and a title for each policy of the runs that have several."""
    titles: dict[str, str] = {}
    for run in (run for group in groups for run in group.runs):
        if len(names := [name for name in run.history.names if _stem(name) == "mean_return_by_policy"]) > 1:
            titles |= {name: f"Return of {name.partition('/')[2]}" for name in names}
    return dict(itertools.islice(titles.items(), _MAX_POLICIES))


def _best(groups: Sequence[RunGroup]) -> list[RunGroup]:
    """The MAX_GROUPS that have the highest rating or training return, in their original order."""

    def rank(index: int) -> float:
        result = groups[index].final("rating") or groups[index].final("mean_return")
        return -result.mean if result else float("inf")

    return [groups[index] for index in sorted(sorted(range(len(groups)), key=rank)[:MAX_GROUPS])]


def _series(groups: StyledGroups, metric: str, x_metric: XMetric) -> list[Series]:
    series = []
    for group, css in groups:
        others = {run.name: curve for run in group.runs if (curve := run.history.curve(metric, x_metric))}
        if others:
            ends = [run.history.last(x_metric) or 0.0 for run in group.runs]
            end = max(*ends, *(curve.x[-1] for curve in others.values()))
            averaged = {run.name: others.pop(run.name) for run in group.averaged if run.name in others}
            series.append(Series(group.name, css, averaged, others, end))
    return series


def _groups_by_metric(groups: StyledGroups) -> dict[tuple[str, str], StyledGroups]:
    """By name and meaning, so that algorithms share a chart only where they mean the same by a name."""
    found = defaultdict(list)
    for group, css in groups:
        for metric in _metrics(group):
            found[metric].append((group, css))
    return dict(found)


def _metrics(group: RunGroup) -> Iterator[tuple[str, str]]:
    """Each name with its meaning. A metric that the learner does not declare is the algorithm's."""
    algorithm = ALGORITHMS.get(group.keys.get("algorithm", ""))  # unlike [], this imports no user's module
    meanings = {_stem(name): text for name, text in (algorithm.metrics if algorithm else {}).items()}
    for name in dict.fromkeys(name for run in group.runs for name in run.history.names):
        stem = _stem(name)
        if stem in _EPISODE_METRICS:
            yield name, LEARNER_METRICS[stem].meaning
        elif stem not in LEARNER_METRICS and stem not in _NOT_DRAWN:
            yield name, meanings.get(stem) or meanings.get(stem.removesuffix("_by_policy"), "")


def _chart_order(name: str) -> tuple[int, str]:
    """Losses come first, then the algorithm's other metrics, those of episodes, and each policy's own."""
    stem = _stem(name)
    if stem.endswith("_by_policy"):
        return 2 + len(_EPISODE_METRICS), name
    if stem in _EPISODE_METRICS:
        return 2 + _EPISODE_METRICS.index(stem), name
    return 0 if stem.endswith("loss") else 1, name


def _stem(name: str) -> str:
    """`env_info` for `env_info/lives`."""
    return name.partition("/")[0]
