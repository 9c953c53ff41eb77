"""What every Q model is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.offline.episodes import Episodes
from distrl.offline.target import Target

MAX_FOLDS = 32


class Scores(NamedTuple):
    """By models that did not see the step's episode."""

    q: Array  # [step] of the logged action
    v: Array  # [step] the mean of q over the target's actions
    fold_values: Array  # [fold] each model's mean v over all first steps; empty if nothing was fitted
    has_converged: bool
    kind: str
    guessed_share: float = 0.0  # of the target's actions, for which a table has too few visits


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
    def limit(self) -> int | None:
        return time_limit(self.episodes)

    @cached_property
    def steps_ahead(self) -> float:
        """The most that an episode's discounts can add up to."""
        return float(discounted_steps(self.gamma, self.limit or math.inf))

    @cached_property
    def returns(self) -> Array:
        """[step] the behaviour policy's, from that step on."""
        return scanned(self.episodes.reward, self.gamma * ~self.episodes.is_last)


def require_folds(episodes: Episodes, folds: int) -> None:
    if (count := episodes.count) < folds:
        fewer = f", or use --folds {count}" if count > 1 else ""
        raise InputError(
            f"{episodes.source} has too few episodes: {count}, where {folds} folds need {folds}. Log more"
            f"{fewer}. The estimators is and wis need no folds, nor does a model that is already fitted."
        )


def time_limit(episodes: Episodes) -> int | None:
    """The longest length, if an episode was cut there, or too many end there for chance."""
    longest = int(episodes.lengths.max())
    reach_it = episodes.lengths == longest
    return (
        longest if episodes.is_cut[reach_it].any() or reach_it.sum() >= max(3, episodes.count / 20) else None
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
