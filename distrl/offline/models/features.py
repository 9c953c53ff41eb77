"""Observations and actions as a small network's inputs."""

import math

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.specs import Array, Arrays, Column, Columns, one_hot

_GRID = 16  # an image is averaged down to this many cells a side
_CLIP = 10.0  # deviations
_BYTES_AT_ONCE = 1 << 25


def pooled(values: Array, column: Column) -> Array:
    """[row, ...] -> float32 [row, value], with the long axes of an image averaged down."""
    long_axes = [axis for axis, side in enumerate(column.shape, 1) if side > 2 * _GRID]
    if len(long_axes) < 2:
        return values.reshape(len(values), -1).astype(np.float32, copy=False)
    pieces = []
    for piece in np.array_split(values, min(values.nbytes // _BYTES_AT_ONCE + 1, len(values))):
        for axis in long_axes:
            starts = np.arange(_GRID) * piece.shape[axis] // _GRID
            piece = np.add.reduceat(piece, starts, axis, np.float32)
        pieces.append(piece.reshape(len(piece), -1))
    return np.concatenate(pieces)


class Features:
    """Numbers are standardised, and discrete values are one-hot."""

    def __init__(self, seen: Arrays, columns: Columns) -> None:
        steps = len(next(iter(seen.values())))
        numbers: list[Array] = [np.empty((steps, 0), np.float32)]
        indices: list[Array] = [np.empty((steps, 0), np.int64)]
        self._choices: list[int] = []
        for name, column in columns.items():
            if column.choices:
                indices.append(seen[name].reshape(steps, -1) - (column.starts or 0))
                self._choices += column.choices
            else:
                numbers.append(pooled(seen[name], column))
        self._numbers, self._indices = np.hstack(numbers), np.hstack(indices)
        mean, spread = moments(self._numbers)
        self._numbers -= mean
        self._numbers /= spread
        self._numbers.clip(-_CLIP, _CLIP, self._numbers)
        self.is_one_category = len(self._choices) == 1 and not self._numbers.shape[1]
        self.size = self._numbers.shape[1] + sum(self._choices)

    def __call__(self, rows: Array) -> list[Array]:
        """[...] -> pieces [..., feature] to be joined"""
        return [
            self._numbers[rows],
            *([one_hot(self._indices[rows], self._choices)] if self._choices else []),
        ]

    def states(self, most: int) -> Array | None:
        """[step] a number for each distinct row, if there are at most `most`."""
        state = np.zeros(len(self._numbers), np.int64)
        for column in (*self._indices.T, *self._numbers.T):
            distinct, value = np.unique(column, return_inverse=True)
            if len(distinct) > most:
                return None
            distinct, state = np.unique(state * len(distinct) + value, return_inverse=True)
            if len(distinct) > most:
                return None
        return state


class ActionFeatures:
    def __init__(self, values: ActionValues, taken: Array) -> None:
        self._is_choice, self._first = values.is_choice, values.low[values.is_choice]
        self.branches = (values.high[values.is_choice] - self._first + 1).astype(int).tolist()
        self._mean, self._spread = moments(taken[:, ~values.is_choice])
        self.size = sum(self.branches) + len(self._mean)

    def __call__(self, action: Array) -> Array:
        """[..., value] -> float32 [..., feature]: the choices, then the continuous values"""
        numbers = ((action[..., ~self._is_choice] - self._mean) / self._spread).clip(-_CLIP, _CLIP)
        chosen = [one_hot(action[..., self._is_choice] - self._first, self.branches)] if self.branches else []
        return np.concatenate([*chosen, numbers], -1, dtype=np.float32)


def moments(values: Array) -> tuple[Array, Array]:
    """The mean and deviation of each column, from a bounded sample. A constant one has a deviation of 1."""
    count = max(_BYTES_AT_ONCE // 8 // max(math.prod(values.shape[1:]), 1), 1)
    rows = np.random.default_rng(0).integers(len(values), size=count) if len(values) > count else slice(None)
    sample = values[rows].astype(float)
    mean, spread = sample.mean(0), sample.std(0)
    return mean, np.where(spread > 1e-7 * np.abs(mean), spread, 1)
