"""A simulator behind a run's connectors, so that a search sees imagined steps as a policy sees real ones."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from distrl.agent.search.env_trial import try_environment
from distrl.agent.spec import AgentSpec
from distrl.core.errors import InputError
from distrl.core.interfaces import ActingProtocol
from distrl.core.search import SimulatedStep
from distrl.core.specs import Array, Arrays
from distrl.envs.games.game import Game, GameSimulator
from distrl.mcts.restoring.simulator import RestoringSimulator
from distrl.mcts.restoring.snapshots import ONLOOKERS, Snapshots, layers


class Lookahead:
    """A `Simulator` for environments like `env`. A game makes no use of `snapshots`."""

    def __init__(self, parts: AgentSpec, snapshots: Snapshots, env: Any, rng: np.random.Generator) -> None:
        self._parts, self._make, self._rng = parts, snapshots.make, rng
        self._raw: GameSimulator | RestoringSimulator
        if isinstance(env.unwrapped, Game):
            self._raw = require_bare_game(env).simulator()
        else:
            self._raw = RestoringSimulator(snapshots, parts.reader, rng)

    @property
    def is_random(self) -> bool:
        return self._raw.is_random

    def reserve(self, places: int) -> None:
        self._raw.reserve(places)

    def begin(self, envs: Sequence[Any], places: Array) -> AbstractContextManager[Array]:
        return self._raw.begin(envs, places)

    def step(self, sources: Array, actions: Array, targets: Array) -> SimulatedStep:
        obs, *rest = self._raw.step(sources, self._parts.action_connectors.action(actions), targets)
        return SimulatedStep(self._parts.connectors.observation(obs), *rest)  # type: ignore[arg-type]

    def foresaw(self, places: Array, obs: Arrays, mask: Array | None) -> Array:
        """`obs` have not been through the connectors."""
        return self._raw.foresaw(places, obs, mask)

    def observation(self, env: Any) -> Any:
        """A real environment's present one as it gives it, or None if there is no way to ask for it."""
        if isinstance(self._raw, RestoringSimulator):
            return self._raw.observation(env)
        return env.unwrapped.observe()

    def require_fair(self, env: Any, acting: ActingProtocol) -> None:
        """Repeats the trial of a run's start where the network now leads. A game shows all by its rules."""
        if isinstance(self._raw, RestoringSimulator):
            name = env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__
            try_environment(name, self._parts, self._make, env, acting, int(self._rng.integers(2**31)))

    def close(self) -> None:
        if isinstance(self._raw, RestoringSimulator):
            self._raw.close()


def require_bare_game(env: Any) -> Game:
    *wrappers, game = layers(env)
    assert isinstance(game, Game)
    if changing := [type(one).__name__ for one in wrappers if not isinstance(one, ONLOOKERS)]:
        raise InputError(
            f"Search plays a game by its own rules, and would miss the wrapper {changing[0]}. Remove it."
        )
    return game
