"""All estimates of one policy's value, with their intervals or the reason why there is none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.ope.diagnostics import Support, support_of
from distrl.ope.estimators import NEED_MODEL, NEED_RATIOS, Bootstrap, Mean, following
from distrl.ope.intervals import Margin, interval, table_margin, weights_margin, with_fitting_error
from distrl.ope.models.fitting import Fitting
from distrl.ope.models.problem import Problem, Scores
from distrl.ope.target import Target
from distrl.ope.withholding import Withheld, refuse_all, refuse_model, refuse_weights

_SKEWED = ("is", "dr")  # plain means of terms with no bound
_ROUNDING = 1e-6  # of the sizes of an episode's rewards, which may have been float32
_TOLERATED_BIAS = 0.05  # of dm, as a share of the value's scale
_SPANS = {"interval": "v_target", "delta_interval": "v_delta"}
_COVERS = "chance in which episodes were logged"
_MISSES = "wrong probabilities, returns far beyond the logged ones, or a changed environment"
_TABLE_MISSES = (
    "a state that the observation hides, returns far beyond the logged ones, or a changed environment"
)

Fields = dict[str, Any]


@dataclass(frozen=True)
class OPEResult:
    """`summary` is what `distrl ope --json` prints. `episodes` has columns with a row for each episode."""

    summary: dict[str, Any]
    episodes: dict[str, Any]


@dataclass(frozen=True)
class Method:
    estimators: Sequence[str]
    gamma: float
    folds: int
    model: Any  # its name, or the user's own
    seed: int


def judge(target: Target, method: Method, advance: Callable[[float], None]) -> OPEResult:
    """`advance` is told the share of the fitting that is done."""
    # Apart, so that each policy of a ranking meets the same folds and resamples.
    fitting_rng, resampling_rng, spread_rng = np.random.default_rng(method.seed).spawn(3)
    problem, episodes = Problem(target, method.gamma, method.folds, fitting_rng, advance), target.episodes
    usable = [name for name in method.estimators if target.log_ratio is not None or name not in NEED_RATIOS]
    if not usable:
        raise InputError(
            f"There is no estimate by {', '.join(method.estimators)}: {target.why_no_ratio}. Use dm."
        )
    fitting = Fitting(problem)
    scores = fitting.scores(method.model) if NEED_MODEL.intersection(usable) else None
    bootstrap = Bootstrap(episodes, method.gamma, resampling_rng)
    behavior = bootstrap.discounted(episodes.reward, problem.truncations.log_weight)
    checks = ["dr"] if scores and target.log_ratio is not None else []  # dm is held against it
    means = _estimates(problem, bootstrap, scores, {*usable, *checks})
    if scores and "dm" in means:
        means["dm"] = with_fitting_error(means["dm"], scores, spread_rng)
    # A ratio to a return that is not clearly positive could have any size, and point the wrong way.
    rounding = _ROUNDING * bootstrap.discounted(np.abs(episodes.reward)).episodes
    has_gain = behavior.value > rounding.mean() and interval(behavior, Margin())[0] >= 0
    support = support_of(problem, fitting, scores)
    why_none = refuse_all(problem, fitting.is_cut_by_state())
    fields = {}
    for name in {*method.estimators, *checks}:
        if why_none:
            fields[name] = _withheld(None, why_none)
        elif (refusal := _refusal(name, problem, support, scores, method)).value:
            fields[name] = _withheld(behavior.value, refusal.value)
        elif refusal.interval:
            fields[name] = _values(behavior, means[name], has_gain) | {"no_interval": refusal.interval}
        else:
            mean, table = means[name], scores.table if scores and name == "dm" else None
            margin = (
                table_margin(problem, mean.value, table)
                if table
                else weights_margin(problem, mean.value, support)
            )
            fields[name] = _values(behavior, mean, has_gain) | _intervals(
                name, behavior, mean, margin, bootstrap
            )
    if "dm" in fields and "dr" in fields:
        fields["dm"] = _held_against(fields["dm"], fields["dr"], problem)
    fields = {name: fields[name] for name in method.estimators}
    summary = {
        "target": target.kind,
        **fields,
        "gamma": method.gamma,
        "episodes": episodes.count,
        "steps": episodes.steps,
        "time_limit": problem.limit,
        "early_truncations": int(problem.truncations.is_early.sum()),
        "model": scores
        and {"kind": scores.kind, "folds": len(scores.fold_values), "converged": scores.has_converged},
        "diagnostics": support.diagnostics._asdict(),
        "warnings": reasons({name: fields[name] for name in usable}),
    }
    columns = {"episode_id": list(episodes.ids), "length": episodes.lengths}
    columns["v_behavior"] = np.where(bool(why_none), np.nan, behavior.episodes)
    positive = np.where(behavior.episodes > rounding, behavior.episodes, np.nan)
    for name in usable:
        each = np.where("unavailable" in fields[name], np.nan, means[name].episodes)
        columns |= {
            f"{name}_v_target": each,
            f"{name}_v_delta": each - behavior.episodes,
            f"{name}_v_gain": each / positive,
        }
    return OPEResult(summary, columns)


def reasons(fields: Mapping[str, Fields]) -> list[str]:
    """A sentence for each reason why a value or an interval is missing."""
    names: dict[tuple[str, str], list[str]] = {}
    for key, what in (("unavailable", "estimate by"), ("no_interval", "interval for")):
        for name, one in fields.items():
            if key in one:
                names.setdefault((what, one[key]), []).append(name)
    return [f"No {what} {', '.join(found)}: {why}." for (what, why), found in names.items()]


def _estimates(
    problem: Problem, bootstrap: Bootstrap, scores: Scores | None, names: set[str]
) -> dict[str, Mean]:
    episodes, weights, cuts, means = problem.episodes, problem.log_weight, problem.truncations, {}
    for name in names:
        terms, direct = episodes.reward, None
        if scores and name in NEED_MODEL:
            errors = episodes.reward + problem.gamma * following(episodes, scores.v) - scores.q
            # The error of a step that was cut is unknown, and those that go on stand in for it.
            terms = errors * ~cuts.is_early / np.where(episodes.is_last, 1, cuts.kept)
            means[name] = direct = bootstrap.mean(scores.v[episodes.starts])
        if weights is not None and name in NEED_RATIOS:
            if name in _SKEWED:
                weighted = bootstrap.discounted(terms, weights)
            else:
                weighted = bootstrap.normalized(terms, weights, episodes.is_last & ~cuts.is_early)
            means[name] = direct.plus(weighted) if direct else weighted
    return means


def _refusal(
    name: str, problem: Problem, support: Support, scores: Scores | None, method: Method
) -> Withheld:
    weights = refuse_weights(problem, support)
    if name != "dm" or (method.model == "regression" and weights.value):
        return weights
    assert scores
    return refuse_model(problem, support, scores)


def _withheld(behavior: float | None, why: str) -> Fields:
    return {
        "v_behavior": behavior,
        **dict.fromkeys(("v_target", "v_gain", "v_delta", *_SPANS)),
        "unavailable": why,
    }


def _values(behavior: Mean, target: Mean, has_gain: bool) -> Fields:
    return {
        "v_behavior": behavior.value,
        "v_target": target.value,
        "v_gain": target.value / behavior.value if has_gain else None,
        "v_delta": target.value - behavior.value,
        **dict.fromkeys(_SPANS),
    }


def _intervals(name: str, behavior: Mean, target: Mean, margin: Margin, bootstrap: Bootstrap) -> Fields:
    studentizing = bootstrap if name in _SKEWED else None
    return {
        "interval": interval(target, margin, studentizing),
        "delta_interval": interval(target.plus(behavior, -1), margin, studentizing),
        "interval_covers": _COVERS,
        "interval_misses": _TABLE_MISSES if name == "dm" else _MISSES,
    }


def _held_against(dm: Fields, dr: Fields, problem: Problem) -> Fields:
    """dr has no bias, so its interval can refute dm, and can serve a model that has none of its own."""
    if dm["v_target"] is None or not dr["interval"]:
        return dm
    (low, high), value = dr["interval"], dm["v_target"]
    scale = max(abs(dr["v_target"]), float(problem.returns.std()))
    if max(low - value, value - high) > max((high - low) / 2, _TOLERATED_BIAS * scale):
        return _withheld(dm["v_behavior"], "the weighted episodes contradict the Q model. Use dr")
    if dm["interval"]:
        return dm
    spans = {span: [min(dr[span][0], dm[key]), max(dr[span][1], dm[key])] for span, key in _SPANS.items()}
    return dr | {key: dm[key] for key in ("v_target", "v_gain", "v_delta")} | spans
