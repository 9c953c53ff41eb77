"""The base classes of games. A game is one environment that both players step in turn."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.core.search import SimulatedStep
from distrl.core.spaces import Symmetry
from distrl.core.specs import MASK, Array, Arrays

BOARD = "board"
BOARD_COLUMN = f"obs/{BOARD}"


class GameSimulator(ABC):
    """A `Simulator` for tree search, which holds one position of a game for each node."""

    is_random = False

    @abstractmethod
    def reserve(self, nodes: int) -> None: ...

    @abstractmethod
    def put(self, games: Sequence[Any], nodes: Array) -> None:
        """Copies the current position of each game to its node."""

    @abstractmethod
    def step(self, sources: Array, actions: Array, targets: Array) -> SimulatedStep: ...

    @abstractmethod
    def play_out(self, nodes: Array, rng: np.random.Generator) -> Array:
        """Plays one random game from each node, and returns the first player's outcomes [row]."""

    @contextlib.contextmanager
    def begin(self, envs: Sequence[Any], nodes: Array) -> Iterator[Array]:
        games = [env.unwrapped for env in envs]
        self.put(games, nodes)
        yield np.array([game.side for game in games], float)

    def predicted(self, nodes: Array, obs: Arrays, mask: Array | None) -> Array:
        return np.ones(len(nodes), bool)


class Game(gym.Env[Any, Any], ABC):
    """Observations are for the player to move. Rewards are the first player's, and sum to -1 up to 1."""

    symmetries: tuple[Symmetry, ...] = ()
    board_shape: tuple[int, ...] | None = None  # planes, rows and columns, if `board` starts with those

    def __init__(self, board: gym.Space[Any], actions: int) -> None:
        self.metadata, self.render_mode = {"render_modes": ["ansi"], "render_fps": 1}, "ansi"
        self.observation_space = gym.spaces.Dict({BOARD: board, MASK: gym.spaces.MultiBinary(actions)})
        self.action_space = gym.spaces.Discrete(actions)
        self.actions = actions
        self.moves = 0  # made so far

    @property
    def title(self) -> str:
        """A name that two games share exactly if they have the same rules."""
        return type(self).__name__

    @property
    @abstractmethod
    def side(self) -> int:
        """1 if the first player is to move, -1 if the second is, and 0 once the game is over."""

    @abstractmethod
    def observe(self) -> Arrays: ...

    @abstractmethod
    def render(self) -> Any:
        """The position as text."""

    @abstractmethod
    def move_name(self, action: int) -> str: ...

    @abstractmethod
    def simulator(self) -> GameSimulator: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _is_legal(self, action: int) -> bool: ...

    @abstractmethod
    def _move(self, action: int) -> float: ...

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict[str, Any]]:
        super().reset(seed=seed)
        self.moves = 0
        self._start()
        return self.observe(), {}

    def step(self, action: int) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        if not (self.side and self._is_legal(int(action))):
            raise ValueError(f"the action {action} is not legal here")
        reward, self.moves = self._move(int(action)), self.moves + 1
        return self.observe(), reward, not self.side, False, {}
