"""Chooses one action in each of many episodes, by a tree search whose leaves a network evaluates."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from distrl.algorithms.alphazero.ranking import expected_rank
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.interfaces import Task
from distrl.core.search import NO_NODE, JointActions, Plan, Simulator, random_legal
from distrl.core.specs import MASK, Array, Arrays, Column, Columns
from distrl.exploration.sampling import sample_tempered
from distrl.mcts.tree import Leaves, SearchOutput

# The column with an episode's steps and return until now. The rest of the return depends on them under a time
# limit, with ranked rewards, or when the reward comes at the end. Only the critic sees them.
SO_FAR = "so_far"

_MIN_TREES_TO_SPLIT = 128  # with fewer, a second call to the GPU costs more than the overlap saves


def search_columns(actions: int) -> Columns:
    """What a plan adds to a fragment beside the action."""
    return {
        "policy": Column((actions,)),  # the search's policy; all zero during priming episodes
        "search_value": Column(()),  # for the first player
        "side": Column(()),
        "is_random": Column((), "bool"),  # a random action replaced the search's
        SO_FAR: Column((2,)),
    }


def tree_parts(is_asynchronous: bool, trees: int) -> int:
    """On a GPU the trees are split in two, so one half selects leaves while the other's are evaluated."""
    return 2 if is_asynchronous and trees >= _MIN_TREES_TO_SPLIT else 1


class Predictor(Protocol):
    """What the planner needs of the network, and of the values that the learner sends with the weights."""

    is_bounded: bool  # values lie in [-1, 1]
    is_asynchronous: bool  # the host is free while `predict` computes
    temperature: float
    threshold: float  # of ranked rewards
    is_priming: bool  # ranked rewards still need episodes of random play

    def predict(self, inputs: Arrays, so_far: Array | None) -> Callable[[], tuple[Array, Array]]:
        """Returns a function that waits for logits [row, action or more] and the mover's values [row]."""


class AlphaZeroPlanner:
    def __init__(
        self,
        settings: AlphaZeroSettings,
        task: Task,
        network: Predictor,
        simulator: Simulator,
        envs: int,
        rng: np.random.Generator,
    ) -> None:
        from distrl.mcts.search import Search  # imports numba, which the network alone does not need

        self._settings, self._network, self._simulator, self._rng = settings, network, simulator, rng
        self._actions, self._is_game = JointActions(task.actions), task.is_game
        gamma, parts = task.signals["env"].gamma, tree_parts(network.is_asynchronous, envs)
        assert gamma is not None
        self._search = Search(settings, envs, self._actions.count, gamma, network.is_bounded, parts)
        simulator.reserve(self._search.node_count)
        self._so_far = np.zeros((self._search.node_count, 2))
        self._children = np.full(envs, NO_NODE)  # the nodes that the last plan's actions lead to

    def plan(self, envs: Sequence[Any], inputs: Arrays, so_far: Array, explores: bool) -> Plan:
        count, rng = len(envs), self._rng
        legal = self._actions.legal(inputs.get(MASK), count)
        if explores and self._network.is_priming:
            found, side, is_random = SearchOutput.zeros(*legal.shape), np.ones(count), np.ones(count, bool)
        else:
            found, side = self._run_search(envs, inputs, legal, so_far, explores)
            is_random = rng.random(count) < self._settings.random_moves * explores
        action = found.best
        if explores and self._settings.search == "puct" and not is_random.all():
            drawn = sample_tempered(found.policy, self._network.temperature, rng)
            action = np.where(so_far[:, 0] < self._settings.temperature_moves, drawn, action)
        if is_random.any():
            action = np.where(is_random, random_legal(legal, rng), action)
        self._children = self._search.children(action)
        columns = {"policy": found.policy, "search_value": found.value, "side": side, "is_random": is_random}
        reward = np.where(self._children == NO_NODE, 0, self._so_far[self._children, 1] - so_far[:, 1])
        columns |= {"action": self._actions.split(action), SO_FAR: so_far.copy()}
        return Plan(columns, reward, self._children)

    def follow(self, obs: Arrays, mask: Array | None, ended: Array) -> None:
        children = np.where(ended, NO_NODE, self._children)
        self._search.reroot(np.where(self._simulator.predicted(children, obs, mask), children, NO_NODE))

    def _run_search(
        self, envs: Sequence[Any], inputs: Arrays, legal: Array, so_far: Array, explores: bool
    ) -> tuple[SearchOutput, Array]:
        """Also returns the side to move [env]. Without observations, the roots get a uniform prior."""
        count, simulator = len(envs), self._simulator
        if inputs.keys() - {MASK}:
            logits, value = self._network.predict(inputs, None if self._is_game else so_far)()
        else:
            logits, value = np.zeros(legal.shape, np.float32), np.full(count, np.nan)
        node_ids = self._search.roots(count)
        self._so_far[node_ids] = so_far
        with simulator.begin(envs, node_ids) as side:
            roots = Leaves(logits, legal, value, np.zeros(count), side)
            rng = self._rng if explores else None
            return self._search.run(roots, self._evaluate, lambda: simulator.is_random, rng), side

    def _evaluate(self, sources: Array, actions: Array, targets: Array) -> Callable[[], Leaves]:
        obs, mask, reward, side = self._simulator.step(sources, self._actions.split(actions), targets)
        so_far = None
        if not self._is_game:
            so_far = self._so_far[targets] = self._so_far[sources] + np.stack([np.ones(len(side)), reward], 1)
            if ranked := self._settings.ranked_rewards:
                ranks = expected_rank(so_far[:, 1], self._network.threshold, ranked.best_return)
                reward = ranks * (side == 0)
        wait = self._network.predict(obs if mask is None else obs | {MASK: mask}, so_far)

        def leaves() -> Leaves:
            logits, value = wait()
            return Leaves(logits, self._actions.legal(mask, len(side)), value, reward, side)

        return leaves
