"""Q regression: the logged returns, weighted by how likely the target was to go on as the logs did."""

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.ope.estimators import log_weights
from distrl.ope.models.ensemble import BATCH, LEARNING_RATE
from distrl.ope.models.features import Features
from distrl.ope.models.problem import Problem, Scores, scanned
from distrl.ope.models.q_networks import QNetworks

_ROUNDS, _UPDATES_PER_ROUND = 100, 16
_NEVER = -100.0  # stands in for the log of a ratio of zero
_LARGEST_WEIGHT = 50.0
_WATCHED_STARTS = 500
_SETTLED = 0.05  # as a share of the value's scale


def q_regression(problem: Problem, features: Features) -> Scores:
    networks, weights = QNetworks(problem, features), return_weights(problem)
    # Drawing steps by their weight wastes no update on those that have next to none.
    ladders = [weights[steps].cumsum() for steps in problem.training_steps]
    # The episodes that go on stand in for those that were cut short.
    episodes, levels = problem.episodes, []
    kept = np.where(episodes.is_last, 1, problem.truncations.kept)
    returns = scanned(episodes.reward, problem.gamma * ~episodes.is_last / kept)
    for index in range(_ROUNDS):
        shares = problem.rng.random(BATCH * _UPDATES_PER_ROUND)
        drawn = zip(problem.training_steps, ladders, strict=True)
        rows = np.stack([steps[ladder.searchsorted(shares * ladder[-1])] for steps, ladder in drawn])
        rate = LEARNING_RATE * min(2 - 2 * index / _ROUNDS, 1)
        networks.fit(rows.astype(np.int64), returns[rows], BATCH, rate)
        levels.append(networks.first_values(_WATCHED_STARTS).mean())
        problem.advance((index + 1) / _ROUNDS)
    earlier, later = (np.mean(one) for one in np.split(np.array(levels[_ROUNDS // 2 :]), 2))
    has_converged = abs(later - earlier) <= _SETTLED * max(abs(later), networks.scale)
    return networks.scores(bool(has_converged), "Q regression")


def return_weights(problem: Problem) -> Array:
    """[step] the product of the later steps' ratios, capped, with a mean of 1 at each step of time.

    Otherwise the first steps, where the estimate is read, would have next to no weight.
    """
    episodes, log_ratio = problem.episodes, problem.target.log_ratio
    if log_ratio is None:
        raise InputError(f"Q regression needs ratios, and {problem.target.why_no_ratio}. Use --model fqe.")
    so_far = log_weights(episodes, np.maximum(log_ratio, _NEVER))
    later = so_far[episodes.is_last][episodes.episode] - so_far
    largest = np.full(episodes.lengths.max(), -np.inf)
    np.maximum.at(largest, episodes.time, later)
    weights = np.exp(later - largest[episodes.time])
    means = np.bincount(episodes.time, weights) / np.bincount(episodes.time)
    capped: Array = np.minimum(weights / means[episodes.time], _LARGEST_WEIGHT)
    return capped
