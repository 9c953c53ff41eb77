"""A policy whose actions in an episode do not depend on which other episodes it plays, or when."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from distrl.agent.given_steps import GivenSteps
from distrl.agent.multi_policy import MultiPolicy
from distrl.agent.policy import Policy
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.core.specs import ALL, Array, Arrays, take
from distrl.envs.results import unbatched

MAX_COPIES = 16
# Below these, 16 rows take little longer than one.
_SMALL_WEIGHTS, _SMALL_OBSERVATION = 500_000, 2048


def can_batch(checkpoint: Checkpoint, stochastic: bool) -> bool:
    """Whether one call can serve several episodes. A user's algorithm may draw numbers, or keep state."""
    algorithm = checkpoint.config.algorithm
    return not (stochastic or checkpoint.spaces.agents or ":" in algorithm or ALGORITHMS[algorithm].searches)


def is_small(checkpoint: Checkpoint) -> bool:
    weights = sum(one.size for one in checkpoint.policy.values())
    observed = sum(one.size for one in checkpoint.spaces.columns().values())
    return weights <= _SMALL_WEIGHTS and observed <= _SMALL_OBSERVATION


class EvaluatedPolicy(Policy):
    """Each episode has its own random numbers, which follow from `seed` and the episode's seed.

    A matrix product rounds differently for each shape, and a chaotic environment makes much of that. So a
    small network always computes `MAX_COPIES` rows, of which an episode always has the same.
    """

    def __init__(
        self, checkpoint: Checkpoint, stochastic: bool, seed: int, env_may_differ: bool = False
    ) -> None:
        super().__init__(checkpoint, stochastic, seed, env_may_differ)
        self._seed, self._pads = seed, can_batch(checkpoint, stochastic) and is_small(checkpoint)

    def begin(self, seeds: range) -> None:
        """Starts an episode for each seed, in the slots 0, 1 and so on."""
        self._rows = np.array(seeds) % MAX_COPIES
        self._rng.bit_generator.state = np.random.default_rng([self._seed, seeds.start]).bit_generator.state
        if self._is_stochastic and not self._search_policy:  # an acting half may have drawn noise ahead
            self._acting = self._parts.algorithm.acting(self._rng)
            self._acting.load(self._checkpoint.policy)
        self.reset()
        self._copies = self._memory if len(seeds) == 1 else self._memory.select(np.zeros(len(seeds), int))
        self._copies.clear(ALL)

    def act_in(self, slots: Sequence[int], steps: GivenSteps) -> list[Any]:
        return list(unbatched(self._act(self._copies, np.array(slots), steps)))

    def _choose(self, inputs: Arrays, slots: Array) -> Arrays:
        if not self._pads:
            return super()._choose(inputs, slots)
        sources, rows = np.zeros(MAX_COPIES, int), self._rows[slots]
        sources[rows] = np.arange(len(rows))
        return take(super()._choose(take(inputs, sources), slots), rows)


class EvaluatedPolicies(MultiPolicy):
    """The same for a run with several policies."""

    def __init__(self, checkpoint: Checkpoint, stochastic: bool, seed: int) -> None:
        super().__init__(checkpoint, stochastic, seed)
        self._seed = seed

    def begin(self, seeds: range) -> None:
        self._rng, self._scripts = np.random.default_rng([self._seed, seeds.start]), {}
        for policy in self.values():
            cast(EvaluatedPolicy, policy).begin(seeds)

    def _load(self, checkpoint: Checkpoint, seed: int) -> Policy:
        return EvaluatedPolicy(checkpoint, self._is_stochastic, seed)


def evaluated_policy(
    checkpoint: Checkpoint, stochastic: bool, seed: int, env_may_differ: bool
) -> EvaluatedPolicy | EvaluatedPolicies:
    if len(checkpoint.config.policies) > 1:
        return EvaluatedPolicies(checkpoint, stochastic, seed)
    return EvaluatedPolicy(checkpoint, stochastic, seed, env_may_differ)
