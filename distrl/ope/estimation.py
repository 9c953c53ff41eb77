"""The pipeline from a `Target` to its estimates: fit a Q model, measure support, estimate, and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.ope.diagnostics import Support, measure_support
from distrl.ope.estimators import NEED_MODEL, run_estimator, weighted_sum
from distrl.ope.intervals import (
    Bootstrap,
    BootstrapMean,
    Margin,
    table_margin,
    weights_margin,
    with_model_error,
)
from distrl.ope.models import fit_q_model
from distrl.ope.problem import Problem, QValues
from distrl.ope.target import OnProgress, Target, no_progress
from distrl.ope.withholding import check_model, check_truncations, check_weights

_ROUNDING = 1e-6  # relative, of rewards that may have been float32
_MAX_MODEL_BIAS = 0.05  # as a share of the value's scale
_COVERS = "chance in which episodes were logged"
_ALWAYS_MISSES = "returns far beyond the logged ones, or a changed environment"


@dataclass(frozen=True)
class OPEResult:
    """The estimates of one policy's value, as `distrl.ope` returns them.

    Attributes:
        summary: What `distrl ope --json` prints. Under each estimator's name it has `v_behavior` (the logs'
            own mean return), `v_target` (the estimate), their difference `v_delta` and ratio `v_gain`, and
            the 95% `interval` and `delta_interval`. A figure that the logs cannot support is `None`, and
            `warnings` says why. `diagnostics` has the effective sample size and the unsupported share.
        episodes: The columns of `--per-episode`, with a row for each episode: `episode_id`, `length`,
            `v_behavior`, and for each estimator `NAME_v_target`, `NAME_v_delta` and `NAME_v_gain`. A figure
            that the logs cannot support is NaN.

    Example:
        ```python
        result = distrl.ope("runs/logs.distrl", "runs/new")
        print(result.summary["diagnostics"]["effective_sample_size"], result.episodes["wis_v_target"][:5])
        ```
    """

    summary: dict[str, Any]
    episodes: dict[str, Any]


@dataclass(frozen=True)
class _ValueEstimate:
    """One estimator's result."""

    mean: BootstrapMean | None = None
    interval: list[float] | None = None
    delta_interval: list[float] | None = None  # of the difference from the behaviour policy's value
    reason: str = ""  # why there is no mean, or else why there are no intervals
    assumption: str = "wrong probabilities"  # the risk that the intervals leave out


def estimate(
    target: Target,
    estimators: Sequence[str],
    gamma: float,
    folds: int = 5,
    model: Any = "fqe",
    seed: int = 0,
    progress: OnProgress = no_progress,
) -> OPEResult:
    """Estimates the target policy's value. The arguments are those of `distrl.ope`, already checked."""
    has_ratios = target.log_ratio is not None
    usable = [name for name in estimators if has_ratios or name == "dm"]
    if not usable:
        raise InputError(f"There is no estimate by {', '.join(estimators)}: {target.why_no_ratio}. Use dm.")
    # Separate streams give each policy of a ranking the same resamples.
    fit_rng, bootstrap_rng, jackknife_rng = np.random.default_rng(seed).spawn(3)
    problem = Problem(target, gamma, folds, fit_rng, progress)

    q_values = fit_q_model(problem, model) if NEED_MODEL.intersection(usable) else None
    support = measure_support(problem, q_values.table if q_values else None)
    run = _Estimation(problem, q_values, support, Bootstrap(target.episodes, bootstrap_rng))
    if reason := check_truncations(problem):
        return run.result(dict.fromkeys(estimators, _ValueEstimate(reason=reason)), usable, False)

    # dr is computed also when only dm is wanted, as a check of the Q model.
    weighted = {"dr" if name == "dm" else name for name in estimators}
    estimates = {name: run.with_weights(name) for name in weighted}
    if "dm" in estimators:
        direct = run.direct_method(model == "regression", jackknife_rng)
        estimates["dm"] = run.checked_against(direct, estimates["dr"])
    return run.result({name: estimates[name] for name in estimators}, usable, True)


class _Estimation:
    """The steps of `estimate` that follow the fit."""

    def __init__(
        self, problem: Problem, model: QValues | None, support: Support, bootstrap: Bootstrap
    ) -> None:
        self._problem, self._model, self._support, self._bootstrap = problem, model, support, bootstrap
        rewards, log_weight = problem.episodes.reward, problem.truncations.log_weight
        self._behavior = weighted_sum(bootstrap, problem.discounts, rewards, log_weight)

    def with_weights(self, name: str) -> _ValueEstimate:
        """Runs one of the estimators that use importance weights."""
        withheld = check_weights(self._problem, self._support)
        if withheld.value:
            return _ValueEstimate(reason=withheld.value)
        mean = run_estimator(name, self._problem, self._model, self._bootstrap)
        if withheld.interval:
            return _ValueEstimate(mean, reason=withheld.interval)
        margin = weights_margin(self._problem, mean.value, self._support)
        return self._with_intervals(mean, margin, is_skewed=name in ("is", "dr"))

    def direct_method(self, uses_weights: bool, rng: np.random.Generator) -> _ValueEstimate:
        """`uses_weights` says whether the Q model was fitted with importance weights."""
        problem, model = self._problem, self._model
        assert model
        withheld = check_model(problem, self._support, model)
        if reason := (uses_weights and check_weights(problem, self._support).value) or withheld.value:
            return _ValueEstimate(reason=reason)
        mean = run_estimator("dm", problem, model, self._bootstrap)
        if withheld.interval or not model.table:
            return _ValueEstimate(mean, reason=withheld.interval)
        margin = table_margin(problem, mean.value, model.table)
        found = self._with_intervals(with_model_error(mean, model.fold_values, rng), margin)
        return replace(found, assumption="a state that the observation hides")

    def checked_against(self, dm: _ValueEstimate, dr: _ValueEstimate) -> _ValueEstimate:
        """dr is unbiased, so its interval can refute dm, and can serve a model that has none of its own."""
        if not (dm.mean and dr.mean and dr.interval and dr.delta_interval):
            return dm
        (low, high), value = dr.interval, dm.mean.value
        scale = max(abs(dr.mean.value), float(self._problem.returns.std()))
        if max(low - value, value - high) > max((high - low) / 2, _MAX_MODEL_BIAS * scale):
            return _ValueEstimate(reason="the weighted episodes contradict the Q model. Use dr")
        if dm.interval:
            return dm
        deltas = [*dr.delta_interval, value - self._behavior.value]
        return _ValueEstimate(dm.mean, [min(low, value), max(high, value)], [min(deltas), max(deltas)])

    def result(
        self, estimates: Mapping[str, _ValueEstimate], usable: Sequence[str], knows_behavior: bool
    ) -> OPEResult:
        """Estimators that are not `usable`, for lack of ratios, get no warning or column."""
        problem, episodes, model = self._problem, self._problem.episodes, self._model
        behavior = self._behavior
        # A ratio to a return that is not clearly positive could have any size, and point the wrong way.
        sizes = weighted_sum(self._bootstrap, problem.discounts, np.abs(episodes.reward)).per_episode
        rounding = _ROUNDING * sizes
        has_gain = behavior.value > rounding.mean() and self._bootstrap.interval(behavior, Margin())[0] >= 0
        v_behavior = behavior.value if knows_behavior else None
        fields = {name: _fields(found, v_behavior, has_gain) for name, found in estimates.items()}
        summary = {
            "target": problem.target.kind,
            **fields,
            "gamma": problem.gamma,
            "episodes": episodes.count,
            "steps": episodes.steps,
            "time_limit": problem.time_limit,
            "early_truncations": int(problem.truncations.is_early.sum()),
            "model": model
            and {"kind": model.kind, "folds": len(model.fold_values), "converged": model.has_converged},
            "diagnostics": self._support.diagnostics._asdict(),
            "warnings": withheld_reasons({name: fields[name] for name in usable}),
        }
        columns = {"episode_id": list(episodes.ids), "length": episodes.lengths}
        columns["v_behavior"] = np.where(knows_behavior, behavior.per_episode, np.nan)
        positive = np.where(behavior.per_episode > rounding, behavior.per_episode, np.nan)
        for name in usable:
            mean = estimates[name].mean
            columns[f"{name}_v_target"] = values = mean.per_episode if mean else np.full(len(sizes), np.nan)
            columns[f"{name}_v_delta"] = values - behavior.per_episode
            columns[f"{name}_v_gain"] = values / positive
        return OPEResult(summary, columns)

    def _with_intervals(self, mean: BootstrapMean, margin: Margin, is_skewed: bool = False) -> _ValueEstimate:
        interval, delta = self._bootstrap.interval, mean.plus(self._behavior, -1)
        return _ValueEstimate(mean, interval(mean, margin, is_skewed), interval(delta, margin, is_skewed))


def _fields(found: _ValueEstimate, v_behavior: float | None, has_gain: bool) -> dict[str, Any]:
    """One estimator's entry in the summary."""
    fields: dict[str, Any] = {"v_behavior": v_behavior, "v_target": None, "v_gain": None, "v_delta": None}
    fields |= {"interval": found.interval, "delta_interval": found.delta_interval}
    if found.mean is None or v_behavior is None:
        return fields | {"unavailable": found.reason}
    value = found.mean.value
    gain = value / v_behavior if has_gain else None
    fields |= {"v_target": value, "v_gain": gain, "v_delta": value - v_behavior}
    if found.interval is None:
        return fields | {"no_interval": found.reason}
    return fields | {"interval_covers": _COVERS, "interval_misses": f"{found.assumption}, {_ALWAYS_MISSES}"}


def withheld_reasons(entries: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A sentence for each reason why a value or an interval is missing from these entries of a summary."""
    names: dict[tuple[str, str], list[str]] = {}
    for key, what in (("unavailable", "estimate by"), ("no_interval", "interval for")):
        for name, fields in entries.items():
            if key in fields:
                names.setdefault((what, fields[key]), []).append(name)
    return [f"No {what} {', '.join(found)}: {why}." for (what, why), found in names.items()]
