"""The rules of games won by a line of stones, compiled.

A position is three integers: the stones of the player to move, the other's, and the side. A column takes
one bit more than it has rows, and that bit stays empty, so no line runs on from one column into the next.
"""

from typing import NamedTuple

import numpy as np

from distrl.core.imports import kernel
from distrl.core.specs import Array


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
def advance(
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
def play_out(board: Board, bits: Array, positions: Array, draws: Array) -> Array:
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
