"""Loads OpenSpiel's games. Those that a tree search can play are a `Game`."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from distrl.core.errors import InputError, suggest
from distrl.core.imports import import_module
from distrl.core.search import SimulatedStep
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.games import openspiel_loading
from distrl.envs.games.game import BOARD, BOARD_COLUMN, Game, GameSimulator
from distrl.envs.games.openspiel_loading import describe_error, first_state, load_game, search_obstacles

MAX_MOVES = 1000
_TRIAL_SECONDS = 30


class OpenSpielRules:
    """Reads OpenSpiel's states. A game that is still on after `max_moves` is a draw."""

    def __init__(self, game: Any, max_moves: int) -> None:
        observations = import_module("open_spiel.python.observation", "env", str(game))
        start = first_state(game, np.random.default_rng(0))
        self.game, self._max_moves = game, start.move_number() + max_moves
        self.actions: int = game.num_distinct_actions()
        self._observer = observations.make_observation(game)
        self.size: int = self._observer.tensor.size + 1
        self._first = start.current_player()
        self._range = game.max_utility() - game.min_utility() or 1.0

    def side(self, state: Any) -> int:
        if state.is_terminal() or state.move_number() >= self._max_moves:
            return 0
        return 1 if state.current_player() == self._first else -1

    def outcome(self, state: Any) -> float:
        """The first player's result of an ended game. As a difference, it suits any constant sum."""
        returns = state.returns()
        return float((returns[self._first] - returns[1 - self._first]) / self._range)

    def observe(self, state: Any, side: int, obs: Array, mask: Array) -> None:
        """Fills `obs` and `mask`. The last value is the side to move, which many tensors do not show."""
        self._observer.set_from(state, self._first if side >= 0 else 1 - self._first)
        obs[:-1], obs[-1] = self._observer.tensor, side
        if side:
            mask[state.legal_actions()] = 1


class OpenSpielSimulator(GameSimulator):
    def __init__(self, rules: OpenSpielRules) -> None:
        self._rules = rules

    def reserve(self, nodes: int) -> None:
        self._states: list[Any] = [None] * nodes

    def put(self, games: Sequence[Any], nodes: Array) -> None:
        for game, node in zip(games, nodes.tolist(), strict=True):
            self._states[node] = game.state.clone()

    def step(self, sources: Array, actions: Array, targets: Array) -> SimulatedStep:
        rules, rows = self._rules, len(sources)
        obs, mask = np.zeros((rows, rules.size), np.float32), np.zeros((rows, rules.actions), bool)
        reward, sides = np.zeros((2, rows))
        for row, (source, action, target) in enumerate(np.stack([sources, actions, targets], 1).tolist()):
            state = self._states[target] = self._states[source].child(action)
            if side := rules.side(state):
                sides[row] = side
                rules.observe(state, side, obs[row], mask[row])
            else:
                reward[row] = rules.outcome(state)
        return SimulatedStep({BOARD_COLUMN: obs}, mask, reward, sides)

    def play_out(self, nodes: Array, rng: np.random.Generator) -> Array:
        outcomes = np.zeros(len(nodes))
        for row, node in enumerate(nodes.tolist()):
            if self._rules.side(self._states[node]):
                state = self._states[node].clone()
                while self._rules.side(state):
                    legal = state.legal_actions()
                    state.apply_action(legal[int(rng.random() * len(legal))])
                outcomes[row] = self._rules.outcome(state)
        return outcomes


class OpenSpiel(Game):
    """`state` is OpenSpiel's own. Further arguments are the game's parameters."""

    def __init__(self, game: str, max_moves: int = MAX_MOVES, **parameters: Any) -> None:
        loaded = load(game, max_moves, **parameters)
        if obstacles := search_obstacles(loaded, sys.modules["pyspiel"].GameType):
            raise InputError(
                f"The game '{game}' {' and '.join(obstacles)}, so it is no single environment. Train on "
                f"env=openspiel:{game}."
            )
        self._rules = rules = OpenSpielRules(loaded, max_moves)
        super().__init__(gym.spaces.Box(-np.inf, np.inf, (rules.size,)), rules.actions)
        shape = tuple(rules.game.observation_tensor_shape())
        self.board_shape = shape if len(shape) == 3 else None
        self._start()

    @property
    def title(self) -> str:
        game = self._rules.game
        values = game.get_type().parameter_specification | game.get_parameters()
        return f"{game.get_type().short_name}({', '.join(f'{key}={values[key]}' for key in sorted(values))})"

    @property
    def side(self) -> int:
        return self._rules.side(self.state)

    def observe(self) -> Arrays:
        board, mask = np.zeros(self._rules.size, np.float32), np.zeros(self.actions, np.int8)
        self._rules.observe(self.state, self.side, board, mask)
        return {BOARD: board, MASK: mask}

    def render(self) -> str:
        return _decoded(self.state.__str__).rstrip()

    def move_name(self, action: int) -> str:
        return _decoded(self.state.action_to_string, action)

    def simulator(self) -> GameSimulator:
        return OpenSpielSimulator(self._rules)

    def _start(self) -> None:
        self.state = first_state(self._rules.game, self.np_random)

    def _is_legal(self, action: int) -> bool:
        return action in self.state.legal_actions()

    def _move(self, action: int) -> float:
        self.state.apply_action(action)
        return 0.0 if self.side else self._rules.outcome(self.state)


def _decoded(describe: Callable[..., str], *arguments: int) -> str:
    """On a board of over 26 columns, OpenSpiel's letters run on into bytes that are not text."""
    try:
        return describe(*arguments)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="backslashreplace")


@functools.cache
def _known_games(pyspiel: Any) -> dict[str, Any]:
    return {one.short_name: one for one in pyspiel.registered_games()}


def openspiel_maker(arguments: dict[str, Any]) -> EnvSpec | Callable[..., Any]:
    """What makes the `game` in `arguments`: a `Game` if it can be one, and else a turn-based environment."""
    given = {key: one for key, one in arguments.items() if key != "max_episode_steps"}  # for `gymnasium.make`
    if not search_obstacles(load(**given), sys.modules["pyspiel"].GameType):
        return gym.spec("distrl/OpenSpiel-v0")
    import_module("pettingzoo", "env", f"openspiel:{arguments['game']}")
    from distrl.envs.games.openspiel_turns import OpenSpielTurns

    return OpenSpielTurns


def load(game: str, max_moves: int = MAX_MOVES, **parameters: Any) -> Any:
    """Checks the arguments of either kind of environment, and returns OpenSpiel's game."""
    if type(max_moves) is not int or max_moves < 1:
        raise InputError(f"env_args.max_moves is {max_moves!r}, but should be a whole number above 0.")
    text, env = game, f"openspiel:{game}"
    pyspiel = import_module("pyspiel", "env", env)
    name, known = text.partition("(")[0].strip(), _known_games(pyspiel)
    if name not in known:
        raise InputError(f"env '{env}': OpenSpiel has no such game.{suggest(name, known)}")
    defaults = known[name].parameter_specification
    if unknown := [key for key in parameters if key not in defaults]:
        keys = [*defaults, "max_moves"]
        raise InputError(f"env_args.{unknown[0]} is not a parameter of '{env}'. It takes: {', '.join(keys)}.")
    plain = json.dumps(parameters, default=lambda it: it.item() if isinstance(it, np.generic) else str(it))
    if not (problem := _try_in_subprocess(name, text, plain)):
        try:
            return load_game(pyspiel, known[name], text, json.loads(plain))
        except Exception as error:  # of a game that the user's own code registers
            problem = describe_error(error)
    given = f" with the env_args {plain:.200}" if parameters else ""
    raise InputError(f"env '{env}'{given} {problem}.")


@functools.cache
def _try_in_subprocess(name: str, text: str, parameters: str) -> str:
    """Returns what another process finds wrong with the game, or "". `parameters` are JSON."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", openspiel_loading.__file__],
            input=json.dumps([name, text, json.loads(parameters)]).encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.path.dirname(str(sys.modules["pyspiel"].__file__))},
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"cannot be loaded: its first move takes over {_TRIAL_SECONDS} s. Choose a smaller game"
    if trial.returncode:
        return "cannot be loaded: it makes OpenSpiel crash. Check its parameters"
    return str(json.loads(trial.stdout.splitlines()[-1]))
