"""What the Q models and estimators share: importance weights, returns, and the folds of cross-fitting."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes
from distrl.ope.features import StateFeatures
from distrl.ope.target import OnProgress, Target, no_progress
from distrl.ope.truncation import Truncations

MAX_LOG_WEIGHT = 300.0  # so that sums of weights stay finite


@dataclass(frozen=True)
class Problem:
    """One target policy on one dataset. Each derived array is computed when it is first needed."""

    target: Target
    gamma: float
    folds: int
    rng: np.random.Generator
    progress: OnProgress = no_progress  # of fitting the Q model

    @property
    def episodes(self) -> Episodes:
        return self.target.episodes

    @cached_property
    def features(self) -> StateFeatures:
        return StateFeatures(self.target.state, self.target.state_columns)

    @cached_property
    def truncations(self) -> Truncations:
        return Truncations(self.episodes, self.gamma)

    @property
    def time_limit(self) -> int | None:
        return self.truncations.time_limit

    @cached_property
    def fold(self) -> Array:
        """[step] its episode's fold. The step's Q values come from a model fitted to the other folds."""
        require_folds(self.episodes, self.folds)
        fold: Array = (self.rng.permutation(self.episodes.count) % self.folds)[self.episodes.episode]
        return fold

    @cached_property
    def training_steps(self) -> list[Array]:
        """For each fold, the steps of the other folds."""
        return [np.flatnonzero(self.fold != fold).astype(np.int32) for fold in range(self.folds)]

    @cached_property
    def log_weight(self) -> Array:
        """[step] the log of the importance weight, corrected for early truncations. It needs ratios."""
        assert self.target.log_ratio is not None
        log_weight: Array = log_weights(self.episodes, self.target.log_ratio) + self.truncations.log_weight
        return log_weight

    @cached_property
    def discounts(self) -> Array:
        """[step] gamma^t"""
        return self.gamma**self.episodes.time

    @cached_property
    def horizon(self) -> float:
        """The most that an episode's discounts can add up to."""
        return float(discount_sum(self.gamma, self.time_limit or math.inf))

    @cached_property
    def returns(self) -> Array:
        """[step] the behaviour policy's return from that step on, as far as the logs go."""
        return backward_scan(self.episodes.reward, self.gamma * ~self.episodes.is_last)


class TableSupport(NamedTuple):
    """How well the logs cover the target policy in a tabular model. Visits are discounted."""

    unsupported_episodes: float  # the share of the target's episodes that reach a step with no logged outcome
    unsupported_actions: float  # the share of its actions in the logged states that were never taken there
    max_step_weight: float  # the most visits per episode that rest on one logged step
    late_value: float  # what it earns after the longest logged episode, where a time limit may lie
    is_markov: bool  # whether the previous step says no more about an outcome than the state does


class QValues(NamedTuple):
    """A Q model's cross-fitted predictions."""

    q: Array  # [step] of the logged action
    v: Array  # [step] the mean of Q over the target's actions
    fold_values: Array  # [fold] each model's mean V over all first steps; empty if nothing was fitted
    has_converged: bool
    kind: str  # names the model in the summary
    table: TableSupport | None = None


def require_folds(episodes: Episodes, folds: int) -> None:
    if (count := episodes.count) < folds:
        fewer = f", or use --folds {count}" if count > 1 else ""
        raise InputError(
            f"{episodes.source} has too few episodes: {count}, where {folds} folds need {folds}. Log more"
            f"{fewer}. The estimators is and wis need no folds, nor does a model that is already fitted."
        )


def log_weights(episodes: Episodes, log_ratio: Array) -> Array:
    """[step] the running sum of `log_ratio` [step] within each episode. After a ratio of 0 it is -inf."""

    def running_sums(values: Array) -> Array:
        sums = values.cumsum()
        within: Array = sums - (sums - values)[episodes.starts][episodes.episode]
        return within

    is_zero = np.isneginf(log_ratio)
    # One enormous term would cost all later episodes their precision.
    bounded = np.where(is_zero, 0, log_ratio).clip(-1000, 1000)
    return np.where(running_sums(is_zero) > 0, -np.inf, running_sums(bounded))


def next_values(episodes: Episodes, values: Array) -> Array:
    """[step] the next step's value, and zero at an episode's end."""
    return np.where(episodes.is_last, 0, np.roll(values, -1))


def discount_sum(gamma: float, steps: Array | float) -> Array:
    """The sum of gamma^t over so many steps."""
    return np.asarray(steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma))


def backward_scan(terms: Array, carry: Array) -> Array:
    """y[t] = terms[t] + carry[t] y[t + 1] along the last axis, in passes that each double their reach."""
    sums, carry, reach = terms.copy(), carry.astype(terms.dtype), 1
    while reach < sums.shape[-1] and carry[..., :-reach].any():
        sums[..., :-reach] += carry[..., :-reach] * sums[..., reach:]
        carry[..., :-reach] = carry[..., :-reach] * carry[..., reach:]
        reach *= 2
    return sums
