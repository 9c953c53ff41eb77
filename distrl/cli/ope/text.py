"""What `distrl ope` prints."""

import logging
from collections.abc import Sequence
from typing import Any

from distrl.core.printable import printable
from distrl.offline.estimators import ESTIMATORS

log = logging.getLogger(__name__)

Summary = dict[str, Any]


def ranked(summaries: list[Summary]) -> Summary:
    """By the first estimator that has a value for every policy."""
    by = next(name for name in _estimators(summaries[0]) if all(one[name]["interval"] for one in summaries))
    return {"ranked_by": by, "ranking": sorted(summaries, key=lambda one: -one[by]["v_target"])}


def warn(summaries: list[Summary]) -> None:
    for summary in summaries:
        for warning in summary["warnings"]:
            log.warning("%s%s", f"{summary['policy']}: " if len(summaries) > 1 else "", warning)


def as_text(summaries: list[Summary]) -> str:
    first, estimators = summaries[0], _estimators(summaries[0])
    behavior = first[estimators[0]]["v_behavior"]
    limit = f"The time limit of {first['time_limit']:,} steps" if first["time_limit"] else "A time limit"
    lines = [
        f"{first['dataset']}: {first['episodes']:,} episodes, {first['steps']:,} steps.",
        f"The behaviour policy's return at a discount of {first['gamma']:g} is {_number(behavior)}.",
        f"{limit} ends an episode for both policies: nothing after it counts.",
    ]
    for summary in summaries:
        lines += ["", *_policy_lines(summary)]
    if len(summaries) > 1:
        lines += ["", *_ranking_lines(ranked(summaries))]
    scopes: dict[tuple[str, str], list[str]] = {}
    for name in estimators:
        if found := next((one[name] for one in summaries if one[name]["interval"]), None):
            scopes.setdefault((found["interval_covers"], found["interval_misses"]), []).append(name)
    lines.append("")
    for (covers, misses), names in scopes.items():
        lines.append(f"The intervals of {', '.join(names)} cover {covers}. They do not cover {misses}.")
    if all(one[name]["v_gain"] is None for one in summaries for name in estimators):
        lines.append("There is no ratio, since the logs' return is not clearly positive. Use the difference.")
    return "\n".join(map(printable, lines))


def _estimators(summary: Summary) -> list[str]:
    return [name for name in summary if name in ESTIMATORS]


def _policy_lines(summary: Summary) -> list[str]:
    rows, missing = [("", "value", "95% interval", "ratio", "difference", "95% interval")], []
    for name in _estimators(summary):
        one = summary[name]
        if "unavailable" in one:
            missing.append(name)
        else:
            gain = "-" if one["v_gain"] is None else _number(one["v_gain"])
            value, delta = _number(one["v_target"]), _number(one["v_delta"], "+")
            rows.append((name, value, _span(one["interval"]), gain, delta, _span(one["delta_interval"], "+")))
    lines = [f"{summary['policy']}, as a {summary['target']} policy:", *_aligned(rows)]
    if missing:
        lines.append(f"No estimate by {', '.join(missing)}: {summary[missing[0]]['unavailable']}.")
    if model := summary["model"]:
        folds = f"in {model['folds']} folds" if model["folds"] else "as it was given"
        lines.append(f"Q model: {model['kind']}, {folds}{'' if model['converged'] else ', not converged'}.")
    found = summary["diagnostics"]
    if (effective := found["effective_sample_size"]) is not None:
        lines.append(
            f"Effective sample size: {effective:,.1f}. Largest weight: {found['largest_weight']:.3g}."
            f" Mean weight: {found['mean_weight']:.3g}."
        )
    return [*lines, f"Actions that the logs barely support: {found['unsupported_share']:.1%}."]


def _ranking_lines(ranking: Summary) -> list[str]:
    by, order = ranking["ranked_by"], ranking["ranking"]
    rows = [
        (f"{place}. {one['policy']}", _number(one[by]["v_target"]), _span(one[by]["interval"]))
        for place, one in enumerate(order, 1)
    ]
    lines = [f"Ranking by {by}:", *_aligned(rows)]
    if order[0][by]["interval"][0] <= order[1][by]["interval"][1]:
        lines.append("The intervals of the first two overlap.")
    return lines


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  " + "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def _span(interval: Sequence[float], sign: str = "") -> str:
    return " to ".join(_number(end, sign) for end in interval)
