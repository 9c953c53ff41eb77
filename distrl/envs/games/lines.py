"""Tic-tac-toe and Connect Four, with compiled rules. Their actions are numbered as in OpenSpiel.

A position is three integers: the stones of the player to move, the other's, and the side. A column takes
one bit more than it has rows, and that bit stays empty, so no line runs on from one column into the next.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from distrl.core.imports import kernel
from distrl.core.search import SimulatedStep
from distrl.core.spaces import Symmetry
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.games.game import BOARD, BOARD_COLUMN, Game, GameSimulator

_FIRST_NODE = np.zeros(1, np.int64)


class Board(NamedTuple):
    rows: int
    columns: int
    line: int  # so many in a row win
    stones_fall: bool  # if so an action is a column, else a cell

    @property
    def bits(self) -> Array:
        """[cell] in reading order, from the top left."""
        row, column = np.divmod(np.arange(self.rows * self.columns), self.columns)
        bits: Array = column * (self.rows + 1) + self.rows - 1 - row
        return bits

    @property
    def actions(self) -> int:
        return self.columns if self.stones_fall else self.rows * self.columns


@kernel
def _moved(board: Board, bits: Array, mine: int, theirs: int, action: int) -> tuple[int, bool]:
    """The mover's stones afterwards, and whether they win."""
    if board.stones_fall:
        bottom = 1 << (action * (board.rows + 1))
        mine |= ((mine | theirs) + bottom) & (bottom * ((1 << board.rows) - 1)) & ~theirs
    else:
        mine |= 1 << bits[action]
    lines = 0
    for direction in (1, board.rows, board.rows + 1, board.rows + 2):
        ends = mine
        for _ in range(board.line - 1):
            ends &= ends >> direction
        lines |= ends
    return mine, lines != 0


@kernel
def _advance(
    board: Board, bits: Array, positions: Array, sources: Array, actions: Array, targets: Array, out: Array
) -> tuple[Array, Array]:
    """Fills `out` [2, row] with rewards and sides, and returns the observations and masks.

    An observation is the cells of the player to move, then the other's. An action is legal while the cell of
    its number is empty, which for a column is the top one.
    """
    cells, flags = len(bits), 1 << bits
    full, obs = flags.sum(), np.empty((len(sources), 2, cells), np.float32)
    mask = np.empty((len(sources), board.columns if board.stones_fall else cells), np.bool_)
    for row, source in enumerate(sources):
        waiting, side = positions[source, 1], positions[source, 2]
        moved, has_won = _moved(board, bits, positions[source, 0], waiting, actions[row])
        out[0, row] = side if has_won else 0
        side = 0 if has_won or moved | waiting == full else -side
        out[1, row] = side
        target = targets[row]
        positions[target, 0], positions[target, 1], positions[target, 2] = waiting, moved, side
        for plane, stones in enumerate((waiting, moved)):
            for cell in range(cells):
                obs[row, plane, cell] = np.float32(stones & flags[cell] != 0)
        for action in range(mask.shape[1]):
            mask[row, action] = (side != 0) & ((moved | waiting) & flags[action] == 0)
    return obs.reshape(len(sources), 2 * cells), mask


@kernel
def _play_out(board: Board, bits: Array, positions: Array, draws: Array) -> Array:
    """[row] the first player's outcome after random moves. `draws` [row, cell] are uniform in [0, 1)."""
    outcomes = np.zeros(len(positions))
    legal = np.empty(board.columns if board.stones_fall else len(bits), np.int64)
    for row in range(len(positions)):
        mine, theirs, side = positions[row, 0], positions[row, 1], positions[row, 2]
        for move in range(draws.shape[1]):
            count = 0
            for action in range(len(legal)):
                legal[count] = action
                count += 1 - (((mine | theirs) >> bits[action]) & 1)
            if not (side and count):
                break
            moved, has_won = _moved(board, bits, mine, theirs, legal[int(draws[row, move] * count)])
            if has_won:
                outcomes[row] = side
                break
            mine, theirs, side = theirs, moved, -side
    return outcomes


class LineSimulator(GameSimulator):
    def __init__(self, board: Board) -> None:
        self._board, self._bits = board, board.bits
        self.reserve(1)

    def reserve(self, nodes: int) -> None:
        self.positions = np.zeros((nodes, 3), np.int64)

    def put(self, games: Sequence[Any], nodes: Array) -> None:
        self.positions[nodes] = [game.position for game in games]

    def step(self, sources: Array, actions: Array, targets: Array) -> SimulatedStep:
        out = np.empty((2, len(sources)))
        obs, mask = _advance(self._board, self._bits, self.positions, sources, actions, targets, out)
        return SimulatedStep({BOARD_COLUMN: obs}, mask, out[0], out[1])

    def play_out(self, nodes: Array, rng: np.random.Generator) -> Array:
        draws = rng.random((len(nodes), len(self._bits)))
        return _play_out(self._board, self._bits, self.positions[nodes], draws)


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
        obs, mask, reward, _ = self._simulator.step(_FIRST_NODE, np.array([action], np.int64), _FIRST_NODE)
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
