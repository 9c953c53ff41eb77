"""All estimates of one policy's value, with their intervals and what speaks against them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.offline.diagnostics import diagnose, warnings
from distrl.offline.estimators import NEED_MODEL, NEED_RATIOS, Bootstrap, Mean, following
from distrl.offline.models.fitting import Fitting
from distrl.offline.models.problem import Problem, Scores
from distrl.offline.target import Target

_SKEWED = ("is", "dr")  # plain means of terms with no bound
_ROUNDING = 1e-6  # of the sizes of an episode's rewards, which may have been float32
_COVERS = "chance in which episodes were logged"
_MISSES = "wrong probabilities, actions and large weights that the logs lack, or a changed environment"
_DM_MISSES = "the Q model's bias, which grows where the logs are thin, or a changed environment"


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
    behavior = bootstrap.discounted(episodes.reward)
    checks = ["dr"] if scores and target.log_ratio is not None else []  # dm is held against it
    means = _estimates(problem, bootstrap, scores, {*usable, *checks})
    if scores and "dm" in means:
        means["dm"] = _with_fitting_error(means["dm"], scores.fold_values, spread_rng)
    # A ratio to a return that is not clearly positive could have any size, and point the wrong way.
    rounding = _ROUNDING * bootstrap.discounted(np.abs(episodes.reward)).episodes
    has_gain = behavior.value > rounding.mean() and _interval(behavior, None)[0] >= 0
    fields = {
        name: _fields(behavior, means.get(name), bootstrap if name in _SKEWED else None, has_gain)
        for name in {*method.estimators, *checks}
    }
    found = diagnose(problem, fitting)
    weighted = [name for name in usable if name in NEED_RATIOS or method.model == "regression"]
    summary: dict[str, Any] = {"target": target.kind}
    for name in method.estimators:
        summary[name] = fields[name]
        if name not in means:
            summary[name]["unavailable"] = target.why_no_ratio
        elif name == "dm":
            fitted = ", in the first states and in the fit" if scores and len(scores.fold_values) else ""
            covers = _COVERS + (fitted or ", in the first states alone")
            summary[name] |= {"interval_covers": covers, "interval_misses": _DM_MISSES}
        else:
            summary[name] |= {"interval_covers": _COVERS, "interval_misses": _MISSES}
    summary |= {
        "gamma": method.gamma,
        "episodes": episodes.count,
        "steps": episodes.steps,
        "time_limit": problem.limit,
        "model": scores
        and {"kind": scores.kind, "folds": len(scores.fold_values), "converged": scores.has_converged},
        "diagnostics": found._asdict(),
        "warnings": warnings(problem, found, scores, weighted, fields),
    }
    columns = {"episode_id": list(episodes.ids), "length": episodes.lengths, "v_behavior": behavior.episodes}
    positive = np.where(behavior.episodes > rounding, behavior.episodes, np.nan)
    for name in usable:
        each = means[name].episodes
        columns |= {
            f"{name}_v_target": each,
            f"{name}_v_delta": each - behavior.episodes,
            f"{name}_v_gain": each / positive,
        }
    return OPEResult(summary, columns)


def _estimates(
    problem: Problem, bootstrap: Bootstrap, scores: Scores | None, names: set[str]
) -> dict[str, Mean]:
    episodes, weights, means = problem.episodes, problem.target.log_weight, {}
    for name in names:
        terms, direct = episodes.reward, None
        if scores and name in NEED_MODEL:
            terms = episodes.reward + problem.gamma * following(episodes, scores.v) - scores.q
            means[name] = direct = bootstrap.mean(scores.v[episodes.starts])
        if weights is not None and name in NEED_RATIOS:
            if name in _SKEWED:
                weighted = bootstrap.discounted(terms, weights)
            else:  # with no weight left, wis has only the logs' own rewards to go by, and wdr has its model
                weighted = bootstrap.normalized(terms, weights, unweighted=name == "wis")
            means[name] = direct.plus(weighted) if direct else weighted
    return means


def _with_fitting_error(mean: Mean, fold_values: Array, rng: np.random.Generator) -> Mean:
    """Resampling leaves the models as they are. Each lacks one fold, so together they are a jackknife."""
    if (folds := len(fold_values)) < 2:
        return mean
    error = fold_values.std() * np.sqrt(folds - 1)
    return mean._replace(resampled=mean.resampled + error * rng.standard_t(folds - 1, len(mean.resampled)))


def _fields(
    behavior: Mean, target: Mean | None, studentizing: Bootstrap | None, has_gain: bool
) -> dict[str, Any]:
    empty = dict.fromkeys(("v_target", "v_gain", "v_delta", "interval", "delta_interval"))
    if target is None:
        return {"v_behavior": behavior.value, **empty}
    delta = target.plus(behavior, -1)
    return {
        "v_behavior": behavior.value,
        "v_target": target.value,
        "v_gain": target.value / behavior.value if has_gain else None,
        "v_delta": delta.value,
        "interval": _interval(target, studentizing),
        "delta_interval": _interval(delta, studentizing),
    }


def _interval(mean: Mean, studentizing: Bootstrap | None) -> list[float]:
    """The percentile interval, widened to hold the studentised one."""
    samples = [mean.resampled, *([studentizing.studentized(mean.episodes)] if studentizing else [])]
    low, high = np.quantile(samples, [0.025, 0.975], axis=1)
    return [float(low.min()), float(high.max())]
