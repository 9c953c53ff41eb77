"""The user's own Q model: an object with `estimate_q` and `estimate_v`, and perhaps `fit`."""

import copy
from typing import Any

import numpy as np

from distrl.core.errors import InputError, blame
from distrl.core.specs import MASK, Array, Arrays, take
from distrl.ope.problem import Problem, QValues


def fit_custom(problem: Problem, model: Any) -> QValues:
    """Fits a copy of the model for each fold. One without `fit` is used as it is."""
    steps, name, episodes = _steps(problem), type(model).__name__, problem.episodes
    with blame("model", name):
        if not hasattr(model, "fit"):
            q, v = _predict(model, "estimate_q", steps), _predict(model, "estimate_v", steps)
            return QValues(q, v, np.empty(0), True, name)
        (q, v), fold_values = np.empty((2, episodes.steps)), np.empty(problem.folds)
        for fold in range(problem.folds):
            fitted, rows = copy.deepcopy(model), problem.fold == fold
            fitted.fit(take(steps, ~rows))
            q[rows] = _predict(fitted, "estimate_q", take(steps, rows))
            v[rows] = _predict(fitted, "estimate_v", take(steps, rows))
            fold_values[fold] = _predict(fitted, "estimate_v", take(steps, episodes.starts)).mean()
            problem.progress((fold + 1) / problem.folds)
    return QValues(q, v, fold_values, True, name)


def _steps(problem: Problem) -> Arrays:
    """The arrays [step, ...] that the manual promises to the model's methods."""
    episodes, target = problem.episodes, problem.target
    steps = {
        **episodes.obs,
        "action": target.taken if target.probs is None else target.taken[:, 0].astype(np.int64),
        "reward": episodes.reward,
        "episode": episodes.episode,
        "step": episodes.time,
        "is_last": episodes.is_last,
        "is_cut_short": problem.truncations.is_early,
        "gamma": np.broadcast_to(problem.gamma, episodes.steps),
        MASK: episodes.mask,
        "target_probs": target.probs,
        "target_actions": target.draws,
        "ratio": None if target.log_ratio is None else np.exp(target.log_ratio.clip(max=700)),
    }
    return {name: array for name, array in steps.items() if array is not None}


def _predict(model: Any, method: str, steps: Arrays) -> Array:
    rows = len(steps["reward"])
    output = getattr(model, method)({name: array.copy() for name, array in steps.items()})
    values = np.asarray(output.detach() if hasattr(output, "detach") else output).astype(float)
    if values.shape not in ((rows,), (rows, 1)) or not np.isfinite(values).all():
        raise InputError(
            f"{type(model).__name__}.{method} should return {rows} finite numbers, one for each step, but "
            f"gave the shape {values.shape}{'' if np.isfinite(values).all() else ' with NaN or infinity'}."
        )
    return values.reshape(rows)
