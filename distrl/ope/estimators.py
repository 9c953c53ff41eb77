"""The five estimators of a policy's value (Jiang and Li 2016; Thomas and Brunskill 2016).

With the importance weight w[t], the product of the probability ratios up to step t, and the TD error
d[t] = r[t] + gamma V[t + 1] - Q[t], each is a mean over the episodes of:

    dm    V[0]                              direct method
    is    sum of gamma^t w[t] r[t]          per-decision importance sampling
    dr    V[0] + sum of gamma^t w[t] d[t]   doubly robust

Their weighted forms, `wis` and `wdr`, divide each w[t] by its mean over the episodes.
"""

import numpy as np

from distrl.core.specs import Array
from distrl.ope.intervals import RESAMPLES, Bootstrap, BootstrapMean
from distrl.ope.problem import MAX_LOG_WEIGHT, Problem, QValues, next_values

ESTIMATORS = ("dm", "is", "wis", "dr", "wdr")
NEED_MODEL = frozenset({"dm", "dr", "wdr"})

_BLOCK_STEPS = 512  # of time, normalised at once to bound the memory
_NEGLIGIBLE_DISCOUNT = 1e-12
_MIN_LOG_SHARE = -600.0  # keeps a weight from vanishing in a resample that lacks the largest


def run_estimator(name: str, problem: Problem, model: QValues | None, bootstrap: Bootstrap) -> BootstrapMean:
    episodes, truncations = problem.episodes, problem.truncations

    def weighted(terms: Array) -> BootstrapMean:
        if name in ("is", "dr"):
            return weighted_sum(bootstrap, problem.discounts, terms, problem.log_weight)
        is_end = episodes.is_last & ~truncations.is_early
        return self_normalized_sum(bootstrap, problem.discounts, terms, problem.log_weight, is_end)

    if name not in NEED_MODEL:
        return weighted(episodes.reward)
    assert model
    direct = bootstrap.mean(model.v[episodes.starts])
    if name == "dm":
        return direct
    td_errors = episodes.reward + problem.gamma * next_values(episodes, model.v) - model.q
    # The TD error at an early truncation is unknown, so those of the continuing episodes are weighted up.
    td_errors = td_errors * ~truncations.is_early / np.where(episodes.is_last, 1, truncations.keep_prob)
    return direct.plus(weighted(td_errors))


def weighted_sum(
    bootstrap: Bootstrap, discounts: Array, terms: Array, log_weight: Array | float = 0.0
) -> BootstrapMean:
    """The mean of each episode's sum of gamma^t w[t] terms[t]. The arrays are [step]."""
    weighted = discounts * np.exp(np.minimum(log_weight, MAX_LOG_WEIGHT)) * terms
    return bootstrap.mean(np.add.reduceat(weighted, bootstrap.episodes.starts))


def self_normalized_sum(
    bootstrap: Bootstrap, discounts: Array, terms: Array, log_weight: Array, is_end: Array
) -> BootstrapMean:
    """`weighted_sum` with weights that have a mean of 1 at each time, in the logs and in each resample.

    An episode keeps its last weight after a step that `is_end`, and has none after any other last step.
    """
    episodes, counts, discounted = bootstrap.episodes, bootstrap.counts, discounts * terms
    groups = counts.shape[1]
    counted = np.flatnonzero(discounts > _NEGLIGIBLE_DISCOUNT)
    counted = counted[episodes.time[counted].argsort(kind="stable")]
    blocks = np.split(counted, np.flatnonzero(np.diff(episodes.time[counted] // _BLOCK_STEPS)) + 1)
    log_ended = np.full((groups, 1), -np.inf)  # the weight that each group's ended episodes keep
    normalized, resampled = np.zeros(episodes.steps), np.zeros(RESAMPLES)
    for rows in blocks:
        # Add up the weights by [group, time], as logarithms.
        group, time = bootstrap.group[episodes.episode[rows]], episodes.time[rows] % _BLOCK_STEPS
        log_own, ends = log_weight[rows], is_end[rows]
        log_running, log_ending = np.full((2, groups, time[-1] + 1), -np.inf)
        np.logaddexp.at(log_running, (group, time), log_own)
        np.logaddexp.at(log_ending, (group[ends], time[ends]), log_own[ends])
        log_kept = np.logaddexp.accumulate(np.hstack([log_ended, log_ending]), axis=1)
        log_totals, log_ended = np.logaddexp(log_running, log_kept[:, :-1]), log_kept[:, -1:]
        # Relative to the largest total at each time, they fit in floating point.
        totals = _exp_ratio(log_totals, log_totals.max(0), _MIN_LOG_SHARE)
        own = _exp_ratio(log_own, log_totals[group, time]) * totals[group, time]
        sums = np.zeros(totals.shape)
        np.add.at(sums, (group, time), own * discounted[rows])
        normalized[rows] = _divide(own, totals.sum(0)[time])
        resampled += _divide(counts @ sums, counts @ totals).sum(1)
    per_episode = np.add.reduceat(normalized * discounted, episodes.starts) * episodes.count
    return BootstrapMean(float(per_episode.mean()), resampled, per_episode)


def _exp_ratio(log_part: Array, log_whole: Array, min_log_ratio: float = -np.inf) -> Array:
    log_ratio = log_part - np.where(np.isneginf(log_whole), 0, log_whole)
    return np.where(np.isneginf(log_part), 0, np.exp(np.maximum(log_ratio, min_log_ratio)))


def _divide(sums: Array, weights: Array) -> Array:
    return np.divide(sums, weights, out=np.zeros_like(sums), where=weights > 0)
