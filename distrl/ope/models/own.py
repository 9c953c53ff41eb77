"""The user's own Q model: an object with `estimate_q` and `estimate_v`, and perhaps `fit`."""

import copy
from typing import Any

import numpy as np

from distrl.core.errors import InputError, blame
from distrl.core.specs import MASK, Array, Arrays, take
from distrl.ope.models.problem import Problem, Scores
from distrl.ope.target import Target


def require_model(model: Any) -> None:
    if isinstance(model, type) or not all(callable(getattr(model, f"estimate_{x}", None)) for x in "qv"):
        raise InputError(
            f"model is {model!r:.80}, but should be fqe, regression, or an object with estimate_q(steps) and "
            "estimate_v(steps)."
        )


def own_scores(problem: Problem, model: Any) -> Scores:
    """With `fit`, each fold gets a copy to fit. Without, the model has been fitted and is used as it is."""
    steps, name, episodes = _steps(problem), type(model).__name__, problem.episodes
    q, v = np.empty((2, episodes.steps))
    fold_values = []
    with blame("model", name):
        if not hasattr(model, "fit"):
            q, v = (_estimate(model, method, steps) for method in ("estimate_q", "estimate_v"))
        for fold in range(problem.folds if hasattr(model, "fit") else 0):
            own, rows = copy.deepcopy(model), problem.step_fold == fold
            own.fit(take(steps, ~rows))
            q[rows], v[rows] = (
                _estimate(own, one, take(steps, rows)) for one in ("estimate_q", "estimate_v")
            )
            fold_values.append(_estimate(own, "estimate_v", take(steps, episodes.starts)).mean())
            problem.advance((fold + 1) / problem.folds)
    return Scores(q, v, np.array(fold_values), True, name)


def _steps(problem: Problem) -> Arrays:
    episodes, target = problem.episodes, problem.target
    steps = {
        **episodes.obs,
        "action": target.taken if target.shares is None else target.taken[:, 0].astype(np.int64),
        "reward": episodes.reward,
        "episode": episodes.episode,
        "step": episodes.time,
        "is_last": episodes.is_last,
        "is_cut_short": problem.truncations.is_early,
        "gamma": np.broadcast_to(problem.gamma, episodes.steps),
    }
    return steps | {name: one for name, one in _optional(target).items() if one is not None}


def _optional(target: Target) -> dict[str, Array | None]:
    return {
        MASK: target.episodes.mask,
        "target_probs": target.shares,
        "target_actions": target.draws,
        "ratio": None if target.log_ratio is None else np.exp(target.log_ratio.clip(max=700)),
    }


def _estimate(model: Any, method: str, steps: Arrays) -> Array:
    rows = len(steps["reward"])
    found = getattr(model, method)({name: one.copy() for name, one in steps.items()})
    values = np.asarray(found.detach() if hasattr(found, "detach") else found).astype(float)
    if values.shape not in ((rows,), (rows, 1)) or not np.isfinite(values).all():
        raise InputError(
            f"{type(model).__name__}.{method} should return {rows} finite numbers, one for each step, but "
            f"gave the shape {values.shape}{'' if np.isfinite(values).all() else ' with NaN or infinity'}."
        )
    return values.reshape(rows)
