"""Searches a batch of trees in lockstep, so that one network call evaluates a new leaf from each tree."""

import math
from collections.abc import Callable

import numpy as np

from distrl.core.search import NO_NODE
from distrl.core.specs import Array
from distrl.mcts import kernels
from distrl.mcts.kernels import SelectionRule
from distrl.mcts.settings import SearchSettings
from distrl.mcts.tree import BatchedTree, Leaves, SearchOutput

# Takes the parents, actions and ids of new nodes, each [row]. It steps the simulator, starts to evaluate the
# new states, and returns a function that waits for the result.
Evaluate = Callable[[Array, Array, Array], Callable[[], Leaves]]


def halving_table(max_actions: int, simulations: int) -> Array:
    """The schedule of sequential halving (Karnin et al. 2013), as [considered actions, simulation].

    Each simulation takes the best action among those that have this many visits. An action that misses a
    round falls behind in visits, so it is never taken again.
    """
    table = np.zeros((max_actions + 1, simulations), np.int32)
    table[1] = np.arange(simulations)
    for considered in range(2, max_actions + 1):
        phases, left = math.ceil(math.log2(considered)), considered
        sizes: list[int] = []  # the number of actions in each round
        while sum(sizes) < simulations:
            sizes += [left] * max(1, simulations // (phases * left))
            left = max(2, left // 2)
        table[considered] = np.repeat(np.arange(len(sizes)), sizes)[:simulations]
    return table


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

        The trees are split into `parts`. One part selects leaves while those of the others are evaluated.
        """
        self._settings, self._actions = settings, actions
        is_gumbel = settings.search == "gumbel"
        weight = float(settings.gumbel_scale if is_gumbel else settings.puct_weight)
        self._exploring = SelectionRule(is_gumbel, weight, weight, float(gamma), 2.0 * is_bounded)
        # A low Gumbel scale keeps self-play varied, but would let the prior overrule a win that was found.
        # Below the root, a high one would settle on a draw before a win has been tried.
        self._exploiting = self._exploring._replace(root_weight=max(weight, float(is_bounded)))
        considered = min(settings.gumbel_actions, actions, settings.simulations) if is_gumbel else 1
        self._halving = np.ascontiguousarray(halving_table(considered, settings.simulations).T)
        self._reused_nodes = 1 + settings.simulations * settings.reuse_subtree
        self._batch = BatchedTree.empty(trees, self._reused_nodes + settings.simulations, actions)
        self._steps = np.zeros((parts, 3, -(-trees // parts)), np.int64)
        self._is_rerooted = False
        self.node_count = self._batch.node_ids.size

    def roots(self, count: int) -> Array:
        """The node ids [count] of the first trees' roots."""
        return self._batch.node_ids[:count, 0].copy()

    def run(
        self,
        roots: Leaves,
        evaluate: Evaluate,
        is_random: Callable[[], bool],
        rng: np.random.Generator | None,
    ) -> SearchOutput:
        """Runs all simulations. The trees start empty, unless `reroot` was called since the last run.

        With `rng` the search explores, by adding noise at the roots.
        """
        count, rule = len(roots.side), self._exploring if rng else self._exploiting
        if not self._is_rerooted:
            self._batch.trees["used"] = 0
        self._is_rerooted = False
        self._widen_for(roots)
        kernels.init_roots(self._batch, rule, roots, self._noise(count, rng), self._settings.dirichlet_share)
        size = -(-count // len(self._steps))
        parts = [(at * size, min((at + 1) * size, count), steps) for at, steps in enumerate(self._steps)]
        pending: dict[int, tuple[Array, Callable[[], Leaves]]] = {}  # by part
        for halving in self._halving:
            for part, (start, stop, steps) in enumerate(parts):
                if part in pending:
                    self._expand(rule, *pending.pop(part))
                if rows := kernels.select(self._batch, rule, start, stop, halving, is_random(), steps):
                    targets = steps[2, :rows]
                    pending[part] = targets, evaluate(steps[0, :rows], steps[1, :rows], targets)
        for targets, wait in pending.values():
            self._expand(rule, targets, wait)
        output = SearchOutput.zeros(count, self._actions)
        kernels.summarize(self._batch, rule, *output)
        return output

    def children(self, actions: Array) -> Array:
        """The nodes that `actions` [tree] lead to from the roots, or `NO_NODE` for an untried action."""
        children = np.full(len(actions), NO_NODE)
        kernels.find_children(self._batch, actions, children)
        return children

    def reroot(self, node_ids: Array) -> None:
        """Makes the next search reuse the subtrees below these nodes. They must have no random steps."""
        if self._settings.reuse_subtree:
            kernels.reroot(self._batch, node_ids, self._reused_nodes)
            self._is_rerooted = True

    def _expand(self, rule: SelectionRule, targets: Array, wait: Callable[[], Leaves]) -> None:
        self._widen_for(leaves := wait())
        kernels.expand(self._batch, rule, targets, leaves)

    def _noise(self, count: int, rng: np.random.Generator | None) -> Array:
        shape = count, self._batch.width
        if rng is None:
            return np.zeros(shape)
        if self._exploring.is_gumbel:
            return rng.gumbel(size=shape)
        # Gamma draws, divided by their sum over the legal actions, are Dirichlet.
        return rng.gamma(self._settings.dirichlet_alpha, size=shape)

    def _widen_for(self, leaves: Leaves) -> None:
        if self._batch.width < self._actions:
            widest = int(np.count_nonzero(leaves.legal, 1)[leaves.side != 0].max(initial=0))
            if widest > self._batch.width:
                self._batch = self._batch.widened(min(widest + widest // 4, self._actions))
