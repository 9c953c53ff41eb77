"""The output of `distrl ope`: its text, its JSON, and the CSV file of `--per-episode`."""

import csv
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrl.core.errors import InputError
from distrl.core.printing import printable, significant
from distrl.ope.estimation import OPEResult, withheld_reasons
from distrl.ope.estimators import ESTIMATORS

log = logging.getLogger(__name__)

Summary = dict[str, Any]


def ranked(summaries: list[Summary]) -> Summary:
    """Ranks the policies by the first estimator that has a value for the most policies."""
    names = _estimators(summaries[0])
    by = min(names, key=lambda name: sum("unavailable" in one[name] for one in summaries))
    estimated = [one for one in summaries if "unavailable" not in one[by]]
    return {
        "ranked_by": by if estimated else None,
        "ranking": sorted(estimated, key=lambda one: -one[by]["v_target"]),
        "unranked": [one for one in summaries if "unavailable" in one[by]],
    }


def print_json(summaries: list[Summary]) -> None:
    """Prints one object, and logs its warnings."""
    print(json.dumps(ranked(summaries) if len(summaries) > 1 else summaries[0]))
    for summary in summaries:
        for warning in summary["warnings"]:
            log.warning("%s%s", f"{summary['policy']}: " if len(summaries) > 1 else "", warning)


def as_text(summaries: list[Summary]) -> str:
    first, estimators = summaries[0], _estimators(summaries[0])
    behavior = first[estimators[0]]["v_behavior"]
    behavior_text = "not known" if behavior is None else significant(behavior)
    limit = f"The time limit of {first['time_limit']:,} steps" if first["time_limit"] else "A time limit"
    lines = [
        f"{first['dataset']}: {first['episodes']:,} episodes, {first['steps']:,} steps.",
        f"The behaviour policy's return at a discount of {first['gamma']:g} is {behavior_text}.",
        f"{limit} ends an episode for both policies: nothing after it counts.",
    ]
    if cut := first["early_truncations"]:
        lines.append(f"{cut:,} episodes were truncated earlier, which does not count as their end.")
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
    estimated = [one[name] for one in summaries for name in estimators if "unavailable" not in one[name]]
    if estimated and all(one["v_gain"] is None for one in estimated):
        lines.append("There is no ratio, since the logs' return is not clearly positive. Use the difference.")
    return "\n".join(map(printable, lines)).rstrip()


def _estimators(summary: Summary) -> list[str]:
    return [name for name in summary if name in ESTIMATORS]


def _policy_lines(summary: Summary) -> list[str]:
    rows = [("", "value", "95% interval", "ratio", "difference", "95% interval")]
    fields = {name: summary[name] for name in _estimators(summary)}
    for name, one in fields.items():
        if "unavailable" not in one:
            gain = "-" if one["v_gain"] is None else significant(one["v_gain"])
            delta = _figures(one["v_delta"], one["delta_interval"], "+")
            rows.append((name, *_figures(one["v_target"], one["interval"]), gain, *delta))
    lines = [f"{summary['policy']}, as a {summary['target']} policy:"]
    lines += [*(_aligned(rows) if rows[1:] else ()), *withheld_reasons(fields)]
    if model := summary["model"]:
        folds = f"in {model['folds']} folds" if model["folds"] else "as it was given"
        lines.append(f"Q model: {model['kind']}, {folds}{'' if model['converged'] else ', not converged'}.")
    found = summary["diagnostics"]
    if (effective := found["effective_sample_size"]) is not None:
        lines.append(
            f"Effective sample size: {effective:,.1f}. Largest weight: {found['largest_weight']:.3g}."
            f" Mean weight: {found['mean_weight']:.3g}."
        )
    return [*lines, f"Actions that the logs lack: {found['unsupported_share']:.1%}."]


def _ranking_lines(ranking: Summary) -> list[str]:
    by, order = ranking["ranked_by"], ranking["ranking"]
    if not order:
        return ["There is no ranking, since no policy has an estimate."]
    rows = [
        (f"{rank}. {one['policy']}", *_figures(one[by]["v_target"], one[by]["interval"]))
        for rank, one in enumerate(order, 1)
    ]
    lines = [f"Ranking by {by}:", *_aligned(rows)]
    if unranked := [one["policy"] for one in ranking["unranked"]]:
        lines.append(f"Not ranked, for lack of an estimate: {', '.join(unranked)}.")
    best = [one[by]["interval"] for one in order[:2]]
    if len(best) == 2 and not all(best):
        lines.append("Without intervals for the first two, their order is not certain.")
    elif len(best) == 2 and best[0][0] <= best[1][1]:
        lines.append("The intervals of the first two overlap.")
    return lines


def _aligned(rows: Sequence[tuple[str, ...]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  " + "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _figures(value: float, interval: Sequence[float] | None, plus: str = "") -> tuple[str, str]:
    """The value and its interval, with enough digits to tell the ends apart."""
    width = interval[1] - interval[0] if interval else 0
    digits = min(max(4, 2 + math.ceil(math.log10(abs(value) / width))), 15) if value and width else 4
    shown, *ends = (plus * (one > 0) + significant(one, digits) for one in (value, *(interval or ())))
    return shown, " to ".join(ends) or "-"


def require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"--per-episode would overwrite {path}. Choose another name.")
    if not path.parent.is_dir():
        raise InputError(f"--per-episode is {path}, but there is no directory {path.parent}. Make it first.")


def write_episodes(path: Path, results: list[OPEResult]) -> None:
    names = list(dict.fromkeys(name for one in results for name in one.episodes))
    try:
        with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
            writer = csv.writer(file)
            writer.writerow(["policy", *names])
            for one in results:
                blank = [math.nan] * one.summary["episodes"]
                for row in zip(*(one.episodes.get(name, blank) for name in names), strict=True):
                    writer.writerow(map(_cell, (one.summary["policy"], *row)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet must not take it for a formula
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return "" if math.isnan(value) else value
