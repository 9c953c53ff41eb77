"""Decides which rank gets each environment's steps. A rank keeps its own, unless another is short."""

from collections.abc import Iterable, Sequence

import numpy as np

from distrl.core.specs import Array

_EVEN = 0.85  # of the mean; a rank that has less is short
_REMEMBERED, _SHORTEST_SPAN = 128, 4  # in fragments for each rank; the span is between two reviews


def split_batch(count: int, strengths: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `count`, in proportion to `strengths`, so that all finish soonest."""
    weights = strengths if any(strengths) else [1] * len(strengths)
    total = sum(weights)
    shares = [int(count * weight // total) for weight in weights]
    for _ in range(count - sum(shares)):
        shares[max(range(len(shares)), key=lambda rank: weights[rank] / (shares[rank] + 1))] += 1
    return shares


def transfers(held: Array, wanted: Array) -> Array:
    """[from rank, to rank]: the amounts that turn `held` into `wanted`, with as little moved as possible."""
    kept = np.minimum(held, wanted)
    surplus, lack = (held - kept)[:, None], wanted - kept
    given, taken = surplus.cumsum(0), lack.cumsum()
    overlap = np.minimum(given, taken) - np.maximum(given - surplus, taken - lack)
    moved: Array = np.diag(kept) + overlap.clip(min=0)
    return moved


class ReplayRoutes:
    """Keeps the ranks' shares of a replay about even. Every rank computes the same routes.

    `envs` [from rank, to rank] divides the environments of each fragment. A change of route cuts the episodes
    that are under way, so routes stay as they are for as long as they will do.
    """

    def __init__(self, ranks: int, envs: int) -> None:
        self._envs_per_fragment = envs
        self.envs = self._unmoved = np.eye(ranks, dtype=int) * envs
        self._held = np.zeros(ranks)  # fragments that each rank was given; old ones fade
        self._brought = np.zeros(ranks)  # by each rank's actors, since the last review
        self._first_turn = 0

    @property
    def has_begun(self) -> bool:
        return bool(self._held.any())

    @property
    def moves_any(self) -> bool:
        return not np.array_equal(self.envs, self._unmoved)

    def next_round(self, ready: Sequence[int]) -> list[int]:
        """Which of the ranks that have a fragment bring it now. No rank gets parts of two."""
        size = len(self._held)
        if not self.has_begun:
            self._review(np.bincount(ready, minlength=size).astype(float))
        elif self._brought.sum() >= max(self._held.mean() / 2, _SHORTEST_SPAN * size):
            self._held *= min(1.0, _REMEMBERED * size / self._held.sum())
            self._review(self._brought)
            self._brought = np.zeros(size)
        chosen, is_served = [], np.zeros(size, bool)
        for rank in in_turn(ready, self._first_turn):
            if not is_served[self.envs[rank] > 0].any():
                chosen.append(rank)
                is_served |= self.envs[rank] > 0
        self._first_turn = chosen[0] + 1
        self._brought[chosen] += 1
        self._held += self.envs[chosen].sum(0) / self._envs_per_fragment
        return chosen

    def _review(self, expected: Array) -> None:
        """Takes the first routes that leave no rank short, if each rank brings `expected` more fragments."""
        held = self._held
        choices = [self._unmoved] if _is_even(expected) else []
        choices += [self.envs, self._towards(np.ones(len(held)), expected)]
        for envs in choices:
            if _is_even(held + (expected[:, None] * envs).sum(0) / self._envs_per_fragment):
                self.envs = envs
                return
        self.envs = self._towards(held.max() - held, expected) if np.ptp(held) else choices[-1]

    def _towards(self, weights: Array, expected: Array) -> Array:
        moved = transfers(expected, weights * (expected.sum() / weights.sum()))
        return np.array(
            [
                split_batch(self._envs_per_fragment, row.tolist()) if brought else unmoved
                for row, brought, unmoved in zip(moved, expected, self._unmoved, strict=True)
            ]
        )


def in_turn(ranks: Iterable[int], first: int) -> list[int]:
    """In order from `first` on, and then those before it."""
    return sorted(ranks, key=lambda rank: (rank < first, rank))


def _is_even(amounts: Array) -> bool:
    return bool(amounts.min() >= _EVEN * amounts.mean())
