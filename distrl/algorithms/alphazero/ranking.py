"""Ranked rewards (Laterre et al. 2018): an episode's reward is 1 or -1, by its rank among recent returns."""

import numpy as np

from distrl.algorithms.alphazero.settings import RankedSettings
from distrl.core.specs import Array, Arrays

_TOLERANCE = 2.5e-7  # relative; the threshold reaches the actors as a float32


def expected_rank(returns: Array, threshold: float, best_return: float | None) -> Array:
    """1 above the threshold or at the best possible return, -1 below it, and 0 for a tie."""
    ranks = np.sign(returns - threshold) * ~_ties(returns, threshold)
    if best_return is not None:
        ranks[(returns > best_return) | _ties(returns, best_return)] = 1
    return np.asarray(ranks, float)


def _ties(returns: Array, value: float) -> Array:
    ties: Array = np.abs(returns - value) <= _TOLERANCE * abs(value)
    return ties


class Ranking:
    def __init__(self, settings: RankedSettings) -> None:
        self._settings = settings
        self._returns = np.zeros(0)
        self.episodes = 0

    @property
    def is_priming(self) -> bool:
        return self.episodes < self._settings.priming_episodes

    @property
    def threshold(self) -> float:
        """The percentile is not interpolated, so that an equal return ties with it exactly."""
        if not len(self._returns):
            return 0.0
        return float(np.percentile(self._returns, self._settings.percentile, method="inverted_cdf"))

    def add(self, returns: Array) -> None:
        self._returns = np.append(self._returns, returns)[-self._settings.episodes :]
        self.episodes += len(returns)

    def rank(self, returns: Array, rng: np.random.Generator) -> Array:
        """Gives each of `returns` [episode] 1 or -1. A tie is decided at random."""
        ranks = expected_rank(returns, self.threshold, self._settings.best_return)
        return np.where(ranks == 0, rng.choice([-1.0, 1.0], len(ranks)), ranks)

    def state(self) -> Arrays:
        counts = {"episodes": np.array(self.episodes), "threshold": np.array(self.threshold)}
        return {"returns": self._returns.copy(), **counts}

    def load(self, state: Arrays) -> None:
        self._returns, self.episodes = np.array(state["returns"]), int(state["episodes"])
