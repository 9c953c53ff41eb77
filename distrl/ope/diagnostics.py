"""Measures the effective sample size, and support: how much of what the target does is in the logs."""

from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.ope.problem import MAX_LOG_WEIGHT, Problem, TableSupport
from distrl.ope.target import Target

UNSEEN_EVENTS = 3.0  # an outcome that is expected this often is missing from 1 sample in 20
_SIGNIFICANT_ERRORS = 4.0  # standard errors
_MIN_RATIO_BOUND = 20.0
_ENOUGH_SAMPLES = 50  # of an action, however rare
_MIN_MISSED = 10  # times that the target would have taken an action that the logs never take
_NEGLIGIBLE_DISCOUNT = 1e-3


class Diagnostics(NamedTuple):
    """The `diagnostics` of a summary. The weights are those of whole episodes, and None without ratios."""

    unsupported_share: float  # of the target's actions in the logged states
    unsupported_error: float  # its standard error
    effective_sample_size: float | None = None
    largest_weight: float | None = None
    mean_weight: float | None = None


class Support(NamedTuple):
    """The gaps in the logs that chance does not explain."""

    diagnostics: Diagnostics
    unsupported_actions: float  # a share of all the target's actions or of its first, whichever is larger
    unsupported_episodes: float  # about the share of the target's episodes that have such an action
    missing_weight: float = 0.0  # how far the mean weight is below 1
    excess_ratio: float = 0.0  # how far an episode's ratios are above 1 in sum: a sign of wrong probabilities
    max_weight_share: float = 1.0  # the heaviest episode's share of all weight


def measure_support(problem: Problem, table: TableSupport | None) -> Support:
    """Uses the importance ratios if there are any, and else the table or a model of the behaviour policy."""
    episodes, target = problem.episodes, problem.target
    max_ratio = max(_MIN_RATIO_BOUND, episodes.steps / _ENOUGH_SAMPLES)
    never_logged = _never_logged(target)
    unsupported_episodes = min(float(problem.discounts @ never_logged) / episodes.count, 1.0)
    if target.log_ratio is None:
        if table:
            share, first_share = table.unsupported_actions, 0.0
        else:
            from distrl.ope.models.behavior import unsupported_shares  # imports torch

            share, first_share = unsupported_shares(problem, max_ratio)
        share = max(share, float(never_logged.mean()))
        return Support(Diagnostics(share, 0.0), max(share, first_share), unsupported_episodes)

    # Over logged steps, the mean of the ratios up to a bound is the target's probability of such actions.
    gaps = 1 - np.exp(np.where(target.log_ratio <= np.log(max_ratio), target.log_ratio, -np.inf))
    episode_gap = float(np.add.reduceat(problem.discounts * gaps, episodes.starts).mean())
    significant_gap = _significant_mean(gaps)
    # A continuous action that the logs lack does not lose the episode, since nearby ones are logged.
    if significant_gap and target.action_values.is_choice.all():
        unsupported_episodes = max(unsupported_episodes, min(episode_gap, 1.0))
    log_weights = _episode_log_weights(problem)
    weights, effective, max_weight_share = np.exp(np.minimum(log_weights, MAX_LOG_WEIGHT)), 0.0, 1.0
    if np.isfinite(log_weights.max()):
        relative = np.exp(log_weights - log_weights.max())
        effective, max_weight_share = relative.sum() ** 2 / np.square(relative).sum(), 1 / relative.sum()
    share, error = max(gaps.mean(), never_logged.mean()), gaps.std() / np.sqrt(len(gaps))
    return Support(
        Diagnostics(*map(float, (share, error, effective, weights.max(), weights.mean()))),
        unsupported_actions=max(significant_gap, _significant_mean(gaps[episodes.starts])),
        unsupported_episodes=unsupported_episodes,
        missing_weight=_significant_mean(1 - weights),
        excess_ratio=max(-episode_gap, 0.0) if _significant_mean(-gaps) else 0.0,
        max_weight_share=float(max_weight_share),
    )


def _significant_mean(values: Array) -> float:
    """The mean if it is clearly above 0, and else 0."""
    mean, count = float(values.mean()), len(values)
    return mean if mean > _SIGNIFICANT_ERRORS * values.std() / np.sqrt(count) + UNSEEN_EVENTS / count else 0.0


def _never_logged(target: Target) -> Array:
    """[step] the target's probability of discrete choices that it often makes and the logs never do."""
    often = min(_MIN_MISSED, target.episodes.steps / 4)
    if (probs := target.probs) is not None:
        is_absent = np.bincount(target.taken_index, minlength=probs.shape[1]) == 0
        return np.asarray(probs[:, is_absent & (probs.sum(0) >= often)].sum(1), float)
    assert target.draws is not None
    is_missed = np.zeros(target.draws.shape[:2], bool)
    for column in np.flatnonzero(target.action_values.is_choice):
        drawn = target.draws[..., column]
        choices, counts = np.unique(drawn, return_counts=True)
        missed = np.setdiff1d(choices[counts >= often * drawn.shape[1]], target.taken[:, column])
        is_missed |= np.isin(drawn, missed)
    return np.asarray(is_missed.mean(1))


def _episode_log_weights(problem: Problem) -> Array:
    """[episode] the weight at its last step with a discount that matters, or none if it was censored."""
    starts = problem.episodes.starts
    last = starts + np.add.reduceat(problem.discounts >= _NEGLIGIBLE_DISCOUNT, starts) - 1
    return np.where(problem.truncations.is_early[last], -np.inf, problem.log_weight[last])
