"""How much of what a policy does is in the logs, in figures."""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.ope.estimators import LARGEST_LOG_WEIGHT
from distrl.ope.models.fitting import Fitting
from distrl.ope.models.problem import Problem, Scores

_LEAST_RATIO_BOUND = 20.0
_ENOUGH_TRIES = 50  # of an action, however rare
_SURE = 4.0  # standard errors
_UNSEEN = 3.0  # events that a sample may lack by chance
_MISSED_TRIES = 10  # by the target, of an action that the logs never take
_NEGLIGIBLE_DISCOUNT = 1e-3


class Diagnostics(NamedTuple):
    """A weight is that of a whole episode. There are none without ratios."""

    unsupported_share: float  # of the target's actions, in the logged states
    unsupported_error: float  # its standard error
    effective_sample_size: float | None = None
    largest_weight: float | None = None
    mean_weight: float | None = None


class Support(NamedTuple):
    """What chance does not explain of the logs' gaps, which are 0 if they hold all that the target does."""

    diagnostics: Diagnostics
    lost_actions: float  # a share of the target's actions: of all, or of the first, whichever is larger
    lost_episodes: float  # about the share of the target's episodes that have such an action
    lost_weight: float = 0.0  # how far the mean weight is below 1
    excess: float = 0.0  # how far an episode's ratios are above 1 in sum, which wrong probabilities cause
    largest_share: float = 1.0  # of all weight, that of one episode


def support_of(problem: Problem, fitting: Fitting, scores: Scores | None) -> Support:
    episodes, log_ratio = problem.episodes, problem.target.log_ratio
    bound = max(_LEAST_RATIO_BOUND, episodes.steps / _ENOUGH_TRIES)
    never = _never_logged(problem)
    lost_episodes = min(float(problem.discounts @ never) / episodes.count, 1.0)
    if log_ratio is None:
        table = scores and scores.table
        share, first = (table.unlogged_share, 0.0) if table else fitting.unsupported_shares(bound)
        share = max(share, float(never.mean()))
        return Support(Diagnostics(share, 0.0), max(share, first), lost_episodes)
    # Over logged steps, the mean of the ratios up to a bound is the target's probability of such actions.
    gaps = 1 - np.exp(np.where(log_ratio <= np.log(bound), log_ratio, -np.inf))
    summed = np.add.reduceat(problem.discounts * gaps, episodes.starts)
    if _beyond_chance(gaps) and problem.target.values.is_choice.all():  # nearby values stand in for others
        lost_episodes = max(lost_episodes, min(float(summed.mean()), 1.0))
    logs = _last_log_weights(problem)
    weights, effective, largest_share = np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT)), 0.0, 1.0
    if np.isfinite(logs.max()):
        relative = np.exp(logs - logs.max())
        effective, largest_share = relative.sum() ** 2 / np.square(relative).sum(), 1 / relative.sum()
    share, error = max(gaps.mean(), never.mean()), gaps.std() / np.sqrt(len(gaps))
    return Support(
        Diagnostics(*map(float, (share, error, effective, weights.max(), weights.mean()))),
        max(_beyond_chance(gaps), _beyond_chance(gaps[episodes.starts])),
        lost_episodes,
        _beyond_chance(1 - weights),
        max(-float(summed.mean()), 0.0) if _beyond_chance(-gaps) else 0.0,
        float(largest_share),
    )


def _beyond_chance(values: Array) -> float:
    """Their mean if it is clearly above 0, and else 0."""
    mean, count = float(values.mean()), len(values)
    return mean if mean > _SURE * values.std() / np.sqrt(count) + _UNSEEN / count else 0.0


def _never_logged(problem: Problem) -> Array:
    """[step] the target's probability of choices that it would often have made, and the logs never do."""
    target, steps = problem.target, problem.episodes.steps
    often = min(_MISSED_TRIES, steps / 4)
    if target.shares is not None:
        is_absent = np.bincount(target.chosen, minlength=target.shares.shape[1]) == 0
        return np.asarray(target.shares[:, is_absent & (target.shares.sum(0) >= often)].sum(1), float)
    assert target.draws is not None
    is_missed = np.zeros(target.draws.shape[:2], bool)
    for place in np.flatnonzero(target.values.is_choice):
        drawn = target.draws[..., place]
        choices, counts = np.unique(drawn, return_counts=True)
        missed = np.setdiff1d(choices[counts >= often * drawn.shape[1]], target.taken[:, place])
        is_missed |= np.isin(drawn, missed)
    return np.asarray(is_missed.mean(1))


def _last_log_weights(problem: Problem) -> Array:
    """[episode] at its last step that the discount lets count. One that was cut before that has none."""
    episodes, log_weight = problem.episodes, problem.log_weight
    assert log_weight is not None
    last = episodes.starts + np.add.reduceat(problem.discounts >= _NEGLIGIBLE_DISCOUNT, episodes.starts) - 1
    return np.where(problem.truncations.is_early[last], -np.inf, log_weight[last])
