"""One move in each of many episodes: a search with the network as its judge, and the choice from it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.algorithms.alphazero.layout import SO_FAR, is_bounded
from distrl.algorithms.alphazero.ranking import expected_rank
from distrl.core.search import NOWHERE, Plan, Simulator, random_legal
from distrl.core.specs import MASK, Array, Arrays
from distrl.exploration.sampling import sample_tempered
from distrl.mcts.search import Search, SearchOutput
from distrl.mcts.walks import Leaves

if TYPE_CHECKING:
    from distrl.algorithms.alphazero.acting import AlphaZeroActing

_LEAST_HALVED = 128  # trees; walking through half as many takes less time than another trip to a GPU


def tree_parts(is_asynchronous: bool, trees: int) -> int:
    """Two halves take turns where the host is free while the network computes."""
    return 2 if is_asynchronous and trees >= _LEAST_HALVED else 1


class AlphaZeroPlanner:
    def __init__(self, acting: "AlphaZeroActing", simulator: Simulator, envs: int, simulations: int) -> None:
        self._acting, self._simulator, self._actions, task = acting, simulator, acting.actions, acting.task
        self._settings = settings = acting.settings.model_copy(update={"simulations": simulations})
        gamma = task.signals["env"].gamma
        assert gamma is not None
        parts = tree_parts(acting.network.is_asynchronous, envs)
        self._search = Search(settings, envs, self._actions.count, gamma, is_bounded(settings, task), parts)
        simulator.reserve(self._search.places)
        self._is_game = task.is_game
        self._so_far = np.zeros((self._search.places, 2))
        self._children = np.full(envs, NOWHERE)

    def plan(self, envs: Sequence[Any], inputs: Arrays, so_far: Array, explores: bool) -> Plan:
        count, rng = len(envs), self._acting.rng
        legal = self._actions.legal(inputs.get(MASK), count)
        if explores and self._acting.is_priming:
            found = SearchOutput(
                np.zeros(legal.shape, np.float32), np.zeros(count, np.int64), np.zeros(count)
            )
            side, is_random = np.ones(count), np.ones(count, bool)
        else:
            found, side = self._look_ahead(envs, inputs, legal, so_far, explores)
            is_random = rng.random(count) < self._settings.random_moves * explores
        action = found.best
        if explores and self._settings.search == "puct" and not is_random.all():
            drawn = sample_tempered(found.policy, self._acting.temperature, rng)
            action = np.where(so_far[:, 0] < self._settings.temperature_moves, drawn, action)
        if is_random.any():
            action = np.where(is_random, random_legal(legal, rng), action)
        self._children = self._search.children(action)
        columns = {"policy": found.policy, "search_value": found.value, "side": side, "is_random": is_random}
        reward = np.where(self._children == NOWHERE, 0, self._so_far[self._children, 1] - so_far[:, 1])
        columns |= {"action": self._actions.split(action), SO_FAR: so_far.copy()}
        return Plan(columns, reward, self._children)

    def follow(self, obs: Arrays, mask: Array | None, ended: Array) -> None:
        children = np.where(ended, NOWHERE, self._children)
        self._search.reroot(np.where(self._simulator.foresaw(children, obs, mask), children, NOWHERE))

    def _look_ahead(
        self, envs: Sequence[Any], inputs: Arrays, legal: Array, so_far: Array, explores: bool
    ) -> tuple[SearchOutput, Array]:
        count, simulator = len(envs), self._simulator
        if inputs.keys() - {MASK}:
            logits, value = self._acting.judge(inputs, None if self._is_game else so_far)()
        else:
            logits, value = np.zeros(legal.shape, np.float32), np.full(count, np.nan)
        places = self._search.roots(count)
        self._so_far[places] = so_far
        with simulator.begin(envs, places) as side:
            roots = Leaves(logits, legal, value, np.zeros(count), side)
            rng = self._acting.rng if explores else None
            return self._search.run(roots, self._grow, lambda: simulator.is_random, rng), side

    def _grow(self, sources: Array, actions: Array, targets: Array) -> Callable[[], Leaves]:
        obs, mask, reward, side = self._simulator.step(sources, self._actions.split(actions), targets)
        so_far = None
        if not self._is_game:
            so_far = self._so_far[targets] = self._so_far[sources] + np.stack([np.ones(len(side)), reward], 1)
            if ranked := self._settings.ranked_rewards:
                reward = expected_rank(so_far[:, 1], self._acting.threshold, ranked.best_return) * (side == 0)
        wait = self._acting.judge(obs if mask is None else obs | {MASK: mask}, so_far)

        def leaves() -> Leaves:
            logits, value = wait()
            return Leaves(logits, self._actions.legal(mask, len(side)), value, reward, side)

        return leaves
