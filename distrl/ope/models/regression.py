"""Q regression: least squares towards the logged returns, weighted by the later steps' importance ratios."""

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.ope.models.networks import BATCH_SIZE, LEARNING_RATE, QNetworks
from distrl.ope.problem import Problem, QValues, backward_scan, log_weights

_ITERATIONS, _UPDATES_PER_ITERATION = 100, 16
_MIN_LOG_RATIO = -100.0  # in place of the log of a ratio of zero
_MAX_WEIGHT = 50.0
_MAX_DRIFT = 0.05  # as a share of the value's scale


def fit_regression(problem: Problem) -> QValues:
    networks, weights, episodes = QNetworks(problem), _return_weights(problem), problem.episodes
    # Sampling steps by their weight wastes no update on those that have next to none.
    cdfs = [weights[steps].cumsum() for steps in problem.training_steps]
    keep_prob = np.where(episodes.is_last, 1, problem.truncations.keep_prob)
    returns = backward_scan(episodes.reward, problem.gamma * ~episodes.is_last / keep_prob)
    estimates = []
    for index in range(_ITERATIONS):
        uniform = problem.rng.random(BATCH_SIZE * _UPDATES_PER_ITERATION)
        folds = zip(problem.training_steps, cdfs, strict=True)
        rows = np.stack([steps[cdf.searchsorted(uniform * cdf[-1])] for steps, cdf in folds])
        learning_rate = LEARNING_RATE * min(2 - 2 * index / _ITERATIONS, 1)
        networks.train(rows.astype(np.int64), returns[rows], BATCH_SIZE, learning_rate)
        estimates.append(networks.start_values().mean())
        problem.progress((index + 1) / _ITERATIONS)
    *_, earlier, later = np.reshape(estimates, (4, -1)).mean(1)
    has_converged = abs(later - earlier) <= _MAX_DRIFT * max(abs(later), networks.scale)
    return networks.cross_predict(bool(has_converged), "Q regression")


def _return_weights(problem: Problem) -> Array:
    """[step] the product of the later steps' ratios, scaled to a mean of 1 at each time, and capped.

    Without the scaling the first steps, where the value is read, would have next to no weight.
    """
    episodes, log_ratio = problem.episodes, problem.target.log_ratio
    if log_ratio is None:
        raise InputError(f"Q regression needs ratios, and {problem.target.why_no_ratio}. Use --model fqe.")
    so_far = log_weights(episodes, np.maximum(log_ratio, _MIN_LOG_RATIO))
    later = so_far[episodes.is_last][episodes.episode] - so_far
    largest = np.full(episodes.lengths.max(), -np.inf)
    np.maximum.at(largest, episodes.time, later)
    weights = np.exp(later - largest[episodes.time])
    means = np.bincount(episodes.time, weights) / np.bincount(episodes.time)
    capped: Array = np.minimum(weights / means[episodes.time], _MAX_WEIGHT)
    return capped
