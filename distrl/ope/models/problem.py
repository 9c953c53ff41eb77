"""What every Q model is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes
from distrl.ope.target import Target
from distrl.ope.truncation import Truncations

MAX_FOLDS = 32


class TableReach(NamedTuple):
    """Where the target goes in a table's own model of the environment. Visits are discounted."""

    lost: float  # the share of its episodes that come to a step of which the logs have no outcome
    unlogged_share: float  # of its actions in the logged states, those that were never taken there
    step_share: float  # the most visits of an episode that rest on one logged step
    late_value: float  # what it earns after the longest logged length, where a time limit may lie
    is_markov: bool  # the step before does not tell more of an outcome than the state does


class Scores(NamedTuple):
    """By models that did not see the step's episode."""

    q: Array  # [step] of the logged action
    v: Array  # [step] the mean of q over the target's actions
    fold_values: Array  # [fold] each model's mean v over all first steps; empty if nothing was fitted
    has_converged: bool
    kind: str
    table: TableReach | None = None


@dataclass(frozen=True)
class Problem:
    target: Target
    gamma: float
    folds: int
    rng: np.random.Generator
    advance: Callable[[float], None]  # is told the share of the fitting that is done

    @property
    def episodes(self) -> Episodes:
        return self.target.episodes

    @cached_property
    def fold(self) -> Array:
        """[episode] the number of the model that scores it."""
        require_folds(self.episodes, self.folds)
        return self.rng.permutation(self.episodes.count) % self.folds

    @cached_property
    def step_fold(self) -> Array:
        folds: Array = self.fold[self.episodes.episode]
        return folds

    @cached_property
    def training_steps(self) -> list[Array]:
        """For each fold, the steps of the other folds' episodes."""
        return [np.flatnonzero(self.step_fold != fold).astype(np.int32) for fold in range(self.folds)]

    @cached_property
    def truncations(self) -> Truncations:
        return Truncations(self.episodes)

    @property
    def limit(self) -> int | None:
        return self.truncations.limit

    @cached_property
    def log_weight(self) -> Array | None:
        """[step] for the target's actions so far, and for the episodes that were cut short."""
        own = self.target.log_weight
        return None if own is None else own + self.truncations.log_weight

    @cached_property
    def discounts(self) -> Array:
        """[step]"""
        return self.gamma**self.episodes.time

    @cached_property
    def steps_ahead(self) -> float:
        """The most that an episode's discounts can add up to."""
        return float(discounted_steps(self.gamma, self.limit or math.inf))

    @cached_property
    def returns(self) -> Array:
        """[step] the behaviour policy's, from that step on, as far as the logs go."""
        return scanned(self.episodes.reward, self.gamma * ~self.episodes.is_last)


def require_folds(episodes: Episodes, folds: int) -> None:
    if (count := episodes.count) < folds:
        fewer = f", or use --folds {count}" if count > 1 else ""
        raise InputError(
            f"{episodes.source} has too few episodes: {count}, where {folds} folds need {folds}. Log more"
            f"{fewer}. The estimators is and wis need no folds, nor does a model that is already fitted."
        )


def discounted_steps(gamma: float, steps: Array | float) -> Array:
    return np.asarray(steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma))


def scanned(terms: Array, carry: Array) -> Array:
    """y[t] = terms[t] + carry[t] y[t + 1] along the last axis, in passes that each double their reach."""
    sums, carry, reach = terms.copy(), carry.astype(terms.dtype), 1
    while reach < sums.shape[-1] and carry[..., :-reach].any():
        sums[..., :-reach] += carry[..., :-reach] * sums[..., reach:]
        carry[..., :-reach] = carry[..., :-reach] * carry[..., reach:]
        reach *= 2
    return sums
