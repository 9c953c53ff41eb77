"""Tic-tac-toe and Connect Four. Their actions are numbered as in OpenSpiel."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.core.search import SimulatedStep
from distrl.core.spaces import Symmetry
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.games import bitboards
from distrl.envs.games.bitboards import Board
from distrl.envs.games.game import BOARD, BOARD_COLUMN, Game, GameSimulator

_FIRST_SLOT = np.zeros(1, np.int64)


class LineSimulator(GameSimulator):
    def __init__(self, board: Board) -> None:
        self._board, self._bits = board, board.bits
        self.reserve(1)

    def reserve(self, slots: int) -> None:
        self.positions = np.zeros((slots, 3), np.int64)

    def put(self, games: Sequence[Any], slots: Array) -> None:
        self.positions[slots] = [game.position for game in games]

    def step(self, sources: Array, actions: Array, targets: Array) -> SimulatedStep:
        out = np.empty((2, len(sources)))
        obs, mask = bitboards.advance(self._board, self._bits, self.positions, sources, actions, targets, out)
        return SimulatedStep({BOARD_COLUMN: obs}, mask, out[0], out[1])

    def play_out(self, slots: Array, rng: np.random.Generator) -> Array:
        draws = rng.random((len(slots), len(self._bits)))
        return bitboards.play_out(self._board, self._bits, self.positions[slots], draws)


class LineGame(Game):
    def __init__(self, board: Board, transforms: Sequence[Callable[[Array], Array]]) -> None:
        """`transforms` are the game's symmetries: rotations and reflections of the grid."""
        cells = board.rows * board.columns
        super().__init__(gym.spaces.MultiBinary(2 * cells), board.actions)
        self._board, self._simulator = board, LineSimulator(board)
        self.board_shape = 2, board.rows, board.columns
        orders = (
            transform(np.arange(cells).reshape(board.rows, -1)).ravel().tolist() for transform in transforms
        )
        self.symmetries = tuple(
            Symmetry(observation=(*order, *(cells + cell for cell in order)), action=order[: board.actions])
            for order in orders
        )
        self._start()

    @property
    def side(self) -> int:
        return self.position[2]

    def observe(self) -> Arrays:
        return {BOARD: self._cells.astype(np.int8), MASK: self._mask.astype(np.int8)}

    def render(self) -> str:
        mine, theirs = self._cells.reshape(2, -1)
        first, second = (mine, theirs) if mine.sum() == theirs.sum() else (theirs, mine)
        empty = "." if self._board.stones_fall else np.arange(1, len(mine) + 1).astype(str)
        grid = np.select([first > 0, second > 0], ["X", "O"], empty).reshape(self._board.rows, -1).tolist()
        if self._board.stones_fall:
            grid.append(map(self.move_name, range(self._board.columns)))
        return "\n".join(map(" ".join, grid))

    def move_name(self, action: int) -> str:
        return str(action + 1)

    def simulator(self) -> GameSimulator:
        return LineSimulator(self._board)

    def _start(self) -> None:
        self._simulator.positions[0] = self.position = [0, 0, 1]
        self._cells = np.zeros(2 * self._board.rows * self._board.columns, np.float32)
        self._mask = np.ones(self._board.actions, bool)

    def _is_legal(self, action: int) -> bool:
        return 0 <= action < len(self._mask) and bool(self._mask[action])

    def _move(self, action: int) -> float:
        obs, mask, reward, _ = self._simulator.step(_FIRST_SLOT, np.array([action], np.int64), _FIRST_SLOT)
        assert mask is not None
        self._cells, self._mask = obs[BOARD_COLUMN][0], mask[0]
        self.position = self._simulator.positions[0].tolist()
        return float(reward[0])


class TicTacToe(LineGame):
    def __init__(self) -> None:
        transforms = [
            lambda grid, k=quarters, step=step: np.rot90(grid[:, ::step], k)
            for step in (1, -1)
            for quarters in range(4)
        ]
        super().__init__(Board(3, 3, 3, stones_fall=False), transforms)


class ConnectFour(LineGame):
    def __init__(self) -> None:
        super().__init__(Board(6, 7, 4, stones_fall=True), [np.asarray, np.fliplr])
