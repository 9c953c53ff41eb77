"""The rules for withholding a value or an interval that the logs cannot support. Each names a remedy."""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.ope.diagnostics import Support
from distrl.ope.problem import Problem, QValues

_MIN_EPISODES = 30  # for an interval
_MIN_EFFECTIVE = 50  # effective sample size
_MIN_EFFECTIVE_SHARE = 0.25  # for a value alone, from logs that are too small for the above
_MAX_UNSUPPORTED = 0.05
_RARE_EPISODES, _RARE_SHARE = 5, 1e-3  # what any logs may lack by chance
_EXPLORE = "Log a policy that explores more, or one nearer to the target"


class Withheld(NamedTuple):
    """Why there is no value, or else why there is no interval. A reason is empty if there is one."""

    value: str = ""
    interval: str = ""


def check_truncations(problem: Problem) -> str:
    """Returns why not even the behaviour policy's value is known, or an empty string."""
    episodes, truncations = problem.episodes, problem.truncations

    def features(rows: Array) -> Array:
        return np.column_stack([*problem.features(rows), episodes.action[rows], episodes.reward[rows]])

    if truncations.unseen_share > _MAX_UNSUPPORTED:
        return _stopped_too_soon(problem)
    if truncations.depend_on(features, problem.rng):
        return (
            f"{truncations.is_early.sum():,} episodes were truncated early, in states unlike the others, so "
            "the logs do not show what would have followed. If those are real ends, mark them as terminated"
        )
    return ""


def check_weights(problem: Problem, support: Support) -> Withheld:
    """The rules for the estimators that use importance weights."""
    count, effective = problem.episodes.count, support.diagnostics.effective_sample_size
    if effective is None:
        return Withheld(problem.target.why_no_ratio)
    if reason := _check_support(support.unsupported_episodes, support.unsupported_actions):
        return Withheld(reason)
    if support.excess_ratio > _MAX_UNSUPPORTED:
        return Withheld(
            "the logged actions occur more often than action_prob says. Log the probability with which each "
            "was drawn, with all its digits"
        )
    more = "whole ones" if problem.truncations.is_early.any() else "more"
    too_few = (
        f"the weights leave an effective {effective:.1f} of {count:,} episodes. "
        f"Log {more}, from a policy nearer to the target"
    )
    if effective < min(_MIN_EFFECTIVE, _MIN_EFFECTIVE_SHARE * count):
        return Withheld(too_few)
    if reason := _check_support(support.missing_weight):
        return Withheld(reason)
    has_few = effective < min(_MIN_EFFECTIVE, 0.9 * count)
    reason = _check_interval(problem, support.unsupported_episodes)
    return Withheld(interval=reason or (too_few if has_few else ""))


def check_model(problem: Problem, support: Support, model: QValues) -> Withheld:
    """The rules for the direct method. An interval that is withheld here can still come from `dr`."""
    if table := model.table:
        reason = _check_support(table.unsupported_episodes)
    else:
        reason = _check_support(support.unsupported_episodes, support.unsupported_actions)
    if reason:
        return Withheld(reason)
    if not model.has_converged:
        lower = ", or lower --gamma" if problem.episodes.steps > problem.episodes.count else ""
        return Withheld(f"the Q model has not converged. Log more episodes, nearer to the target{lower}")
    if table and table.is_markov:
        return Withheld(interval=_check_interval(problem, table.unsupported_episodes))
    return Withheld(interval="only dr's interval can bound the Q model's bias, and there is none")


def _check_support(unsupported_episodes: float, unsupported_actions: float = 0.0) -> str:
    if unsupported_actions > _MAX_UNSUPPORTED:
        return f"the logs lack {unsupported_actions:.0%} of the target's actions. {_EXPLORE}"
    return _lacking(unsupported_episodes) if unsupported_episodes > _MAX_UNSUPPORTED else ""


def _check_interval(problem: Problem, unsupported_episodes: float) -> str:
    count = problem.episodes.count
    if count < _MIN_EPISODES:
        return f"there are only {count} episodes. Log at least {_MIN_EPISODES}"
    rare = max(_RARE_EPISODES / count, _RARE_SHARE)
    if unsupported_episodes > rare:
        return _lacking(unsupported_episodes)
    if problem.truncations.unseen_share > rare:
        return _stopped_too_soon(problem)
    if problem.returns.min() == problem.returns.max():
        return "all logged returns are equal, so they do not show how far others may lie. Log more episodes"
    return ""


def _lacking(share: float) -> str:
    percent = f"{min(share, 1):.{0 if share > _MAX_UNSUPPORTED else 1}%}"
    return f"the logs lack what the target does in about {percent} of its episodes. {_EXPLORE}"


def _stopped_too_soon(problem: Problem) -> str:
    step = problem.truncations.unseen_after
    return (
        f"the logs stop while episodes are still open, and too few show what follows step {step:,}. Log for "
        "longer, or lower --gamma. If a time limit ended them, mark them as truncated"
    )
