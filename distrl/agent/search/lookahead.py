"""Gives a search its simulator, checks that the environment suits it, and runs an actor's searches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.core.errors import InputError
from distrl.core.interfaces import ActingProtocol, SearchingProtocol
from distrl.core.search import JointActions, SimulatedStep, random_legal
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.batch import BatchStep
from distrl.envs.games.game import Game, GameSimulator
from distrl.envs.results import unbatched
from distrl.mcts.restoring.copy_check import SpareEnv, explaining_failure, require_restorable
from distrl.mcts.restoring.generators import preserved
from distrl.mcts.restoring.hidden_state import require_no_hidden_state
from distrl.mcts.restoring.simulator import RestoringSimulator
from distrl.mcts.restoring.snapshots import PASSIVE_WRAPPERS, Snapshots, layers, own_generators

_RANDOM_SHARE = 0.02  # of the actions in a check, so that a network does not get stuck in one state
_SECOND_CHECK = 256  # steps until the environment is checked again; the interval then doubles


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

    def predicted(self, node_ids: Array, obs: Arrays, mask: Array | None) -> Array:
        """`obs` have not been through the connectors."""
        return self._simulator.predicted(node_ids, obs, mask)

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


class SelfPlay:
    """Chooses an actor's actions by search."""

    def __init__(self, acting: SearchingProtocol, lookahead: Lookahead, envs: Sequence[Any]) -> None:
        self._planner, self._envs = acting.planner(lookahead, len(envs)), envs
        self._so_far = np.zeros((len(envs), 2))  # each episode's steps and return
        self._acting, self._lookahead = acting, lookahead
        self._steps = self._next_check = 0

    def replace_lookahead(self, lookahead: Lookahead) -> None:
        """Starts with empty trees, because the environments have changed since the last search."""
        self._planner, self._lookahead = self._acting.planner(lookahead, len(self._envs)), lookahead

    def skip_first_check(self) -> None:
        """For an untrained network, which reaches no states that the learner's own check did not."""
        self._next_check = _SECOND_CHECK

    def explore(self, inputs: Arrays) -> Arrays:
        if self._steps == self._next_check:
            self._lookahead.check(self._envs[0], self._acting)
            self._next_check = max(2 * self._steps, _SECOND_CHECK)
        self._steps += 1
        return self._planner.plan(self._envs, inputs, self._so_far, explores=True).columns

    def note(self, step: BatchStep) -> None:
        ended = step.terminated | step.truncated
        self._so_far[:, 0] += 1
        self._so_far[:, 1] += step.reward
        self._so_far[ended] = 0
        self._planner.follow(step.obs, step.mask, ended)
