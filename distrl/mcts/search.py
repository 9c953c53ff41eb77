"""Searches many trees in step, so that each round's leaves are judged in one call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distrl.core.search import NOWHERE
from distrl.core.specs import Array
from distrl.mcts import walks
from distrl.mcts.halving import halving_table
from distrl.mcts.settings import SearchSettings
from distrl.mcts.tree import BatchedTree
from distrl.mcts.walks import Leaves, Rule

# Takes sources, actions and targets, each [row], and returns a function that waits for the leaves.
Grow = Callable[[Array, Array, Array], Callable[[], Leaves]]


class SearchOutput(NamedTuple):
    policy: Array  # [tree, action]: PUCT's visit shares, or Gumbel's improved policy
    best: Array  # [tree]
    value: Array  # [tree] for the first player


class Search:
    def __init__(
        self,
        settings: SearchSettings,
        trees: int,
        actions: int,
        gamma: float,
        is_bounded: bool,
        parts: int = 1,
    ) -> None:
        """`is_bounded` says that all values lie in [-1, 1].

        With several `parts`, the trees of one are walked while the leaves of the others are judged.
        """
        self._settings, self._actions = settings, actions
        is_gumbel = settings.search == "gumbel"
        weight = float(settings.gumbel_scale if is_gumbel else settings.puct_weight)
        self._exploring = Rule(is_gumbel, weight, weight, float(gamma), 2.0 * is_bounded)
        # A low scale keeps self-play varied, but would let the prior overrule a win that search has found.
        # Below the root, a high one would settle on a draw before a win has been tried.
        self._exploiting = self._exploring._replace(root_weight=max(weight, float(is_bounded)))
        considered = min(settings.gumbel_actions, actions, settings.simulations) if is_gumbel else 1
        self._halving = np.ascontiguousarray(halving_table(considered, settings.simulations).T)
        self._kept = 1 + settings.simulations * settings.reuse_subtree
        self._forest = BatchedTree.of(trees, self._kept + settings.simulations, actions)
        self._steps = np.zeros((parts, 3, -(-trees // parts)), np.int64)
        self._is_rerooted = False
        self.places = self._forest.places.size

    def roots(self, count: int) -> Array:
        """The places of the first trees' roots."""
        return self._forest.places[:count, 0].copy()

    def run(
        self, roots: Leaves, grow: Grow, is_random: Callable[[], bool], rng: np.random.Generator | None
    ) -> SearchOutput:
        """One tree for each root: a new one, unless `reroot` came just before. `rng` adds the noise."""
        count, rule = len(roots.side), self._exploring if rng else self._exploiting
        if not self._is_rerooted:
            self._forest.trees["used"] = 0
        self._is_rerooted = False
        self._make_room(roots)
        walks.plant(self._forest, rule, roots, self._noise(count, rng), self._settings.dirichlet_share)
        size = -(-count // len(self._steps))
        parts = [(at * size, min((at + 1) * size, count), steps) for at, steps in enumerate(self._steps)]
        growing: dict[int, tuple[Array, Callable[[], Leaves]]] = {}  # by part
        for halving in self._halving:
            for part, (start, stop, steps) in enumerate(parts):
                if part in growing:
                    self._expand(rule, *growing.pop(part))
                if rows := walks.descend(self._forest, rule, start, stop, halving, is_random(), steps):
                    targets = steps[2, :rows]
                    growing[part] = targets, grow(steps[0, :rows], steps[1, :rows], targets)
        for targets, wait in growing.values():
            self._expand(rule, targets, wait)
        found = SearchOutput(
            np.zeros((count, self._actions), np.float32), np.zeros(count, np.int64), np.zeros(count)
        )
        walks.conclude(self._forest, rule, *found)
        return found

    def children(self, actions: Array) -> Array:
        """The places that these actions lead to from the first roots; `NOWHERE` for an untried one."""
        children = np.full(len(actions), NOWHERE)
        walks.find_children(self._forest, actions, children)
        return children

    def reroot(self, places: Array) -> None:
        """The next search goes on from these nodes' subtrees, which may have no random steps."""
        if self._settings.reuse_subtree:
            walks.reroot(self._forest, places, self._kept)
            self._is_rerooted = True

    def _expand(self, rule: Rule, targets: Array, wait: Callable[[], Leaves]) -> None:
        self._make_room(leaves := wait())
        walks.expand(self._forest, rule, targets, leaves)

    def _noise(self, count: int, rng: np.random.Generator | None) -> Array:
        shape = count, self._forest.width
        if rng is None:
            return np.zeros(shape)
        # Gamma draws, divided by their sum over the legal actions, are Dirichlet.
        return (
            rng.gumbel(size=shape)
            if self._exploring.is_gumbel
            else rng.gamma(self._settings.dirichlet_alpha, size=shape)
        )

    def _make_room(self, leaves: Leaves) -> None:
        if self._forest.width < self._actions:
            widest = int(np.count_nonzero(leaves.legal, 1)[leaves.side != 0].max(initial=0))
            if widest > self._forest.width:
                self._forest = self._forest.widened(min(widest + widest // 4, self._actions))
