"""Gives a search a simulator that applies the run's connectors, and checks that an environment suits it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.core.errors import InputError
from distrl.core.interfaces import ActingProtocol
from distrl.core.search import JointActions, SimulatedStep, random_legal
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.games.game import Game, GameSimulator
from distrl.envs.results import unbatched
from distrl.mcts.restoring.copy_check import SpareEnv, explaining_failure, require_restorable
from distrl.mcts.restoring.generators import preserved
from distrl.mcts.restoring.hidden_state import require_no_hidden_state
from distrl.mcts.restoring.simulator import RestoringSimulator
from distrl.mcts.restoring.snapshots import PASSIVE_WRAPPERS, Snapshots, layers, own_generators

_RANDOM_SHARE = 0.02  # of the actions in a check, so that a network does not get stuck in one state


class Lookahead:
    """A `Simulator` for environments like `env`. A game brings its own, and does not use `snapshots`."""

    def __init__(self, agent: AgentSpec, snapshots: Snapshots, env: Any, rng: np.random.Generator) -> None:
        self._agent, self._make, self._rng = agent, snapshots.make, rng
        self._simulator: GameSimulator | RestoringSimulator
        if isinstance(env.unwrapped, Game):
            self._simulator = require_bare_game(env).simulator()
        else:
            self._simulator = RestoringSimulator(snapshots, agent.reader, rng)

    @property
    def is_random(self) -> bool:
        return self._simulator.is_random

    def reserve(self, nodes: int) -> None:
        self._simulator.reserve(nodes)

    def begin(self, envs: Sequence[Any], node_ids: Array) -> AbstractContextManager[Array]:
        return self._simulator.begin(envs, node_ids)

    def step(self, sources: Array, actions: Array, targets: Array) -> SimulatedStep:
        obs, *rest = self._simulator.step(sources, self._agent.action_connectors.action(actions), targets)
        return SimulatedStep(self._agent.connectors.observation(obs), *rest)  # type: ignore[arg-type]

    def foresaw(self, node_ids: Array, obs: Arrays, mask: Array | None) -> Array:
        """`obs` have not been through the connectors."""
        return self._simulator.foresaw(node_ids, obs, mask)

    def observation(self, env: Any) -> Any:
        """The current raw observation of a real environment, or None if there is no way to get it."""
        if isinstance(self._simulator, RestoringSimulator):
            return self._simulator.observation(env)
        return env.unwrapped.observe()

    def check(self, env: Any, acting: ActingProtocol) -> None:
        """Repeats `check_environment` on the states that the network now reaches. A game needs no check."""
        if isinstance(self._simulator, RestoringSimulator):
            name = env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__
            check_environment(name, self._agent, self._make, env, acting, int(self._rng.integers(2**31)))

    def close(self) -> None:
        if isinstance(self._simulator, RestoringSimulator):
            self._simulator.close()


def require_bare_game(env: Any) -> Game:
    """Returns the game inside `env`, and refuses any wrapper that could change its rules."""
    *wrappers, game = layers(env)
    assert isinstance(game, Game)
    if changing := [type(one).__name__ for one in wrappers if not isinstance(one, PASSIVE_WRAPPERS)]:
        raise InputError(
            f"Search plays a game by its own rules, and would miss the wrapper {changing[0]}. Remove it."
        )
    return game


def check_environment(
    name: str,
    agent: AgentSpec,
    make: Callable[[], Any] | None,
    env: Any = None,
    acting: ActingProtocol | None = None,
    seed: int = 0,
) -> None:
    """Raises an `InputError` if the environment cannot be restored, or has hidden state.

    It runs on instances from `make`, or on copies of `env` if that is None. The actions are random, or come
    from the network of `acting`, which reaches states that random play does not.
    """
    joint, rng = JointActions(agent.spaces.layout), np.random.default_rng(seed)

    def choose(obs: Arrays, mask: Array | None) -> Any:
        if acting is None or rng.random() < _RANDOM_SHARE:
            action = joint.split(random_legal(joint.legal(mask, 1), rng))
        else:
            inputs = agent.connectors.observation({name: one.copy() for name, one in obs.items()})
            action = acting.explore(inputs | ({} if mask is None else {MASK: mask}))["action"]
        return next(iter(unbatched(agent.action_connectors.action(action))))

    open_spare = (lambda: closing(make())) if make else partial(_spare_copy, name, env)
    with closing(SpareEnv(open_spare)) as spare:
        with closing(Snapshots(make)) as snapshots:
            require_restorable(name, spare, snapshots, agent.reader, choose)
        require_no_hidden_state(name, spare, agent.reader, choose, seed)


@contextmanager
def _spare_copy(name: str, env: Any) -> Iterator[Any]:
    """A copy of `env` that may be reset. It is not closed, since it may share a handle with `env`."""
    snapshots = Snapshots(None)
    with preserved(own_generators(env)), snapshots.preserving(env):
        with explaining_failure(name, env):
            copied, _ = snapshots.copy_real(env)
        yield copied
