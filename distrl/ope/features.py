"""Encodes states and actions as the inputs of a small network."""

import math

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.specs import Array, Arrays, Column, Columns, one_hot

_GRID = 16  # an image is pooled to this many cells a side
_CLIP = 10.0  # standard deviations
_CHUNK_BYTES = 1 << 25
_OUTLIER_SHARE = 0.005  # at each end of a column


def pooled(values: Array, column: Column) -> Array:
    """[row, ...] -> [row, value], with the long axes of an image summed over a coarse grid."""
    long_axes = [axis for axis, side in enumerate(column.shape, 1) if side > 2 * _GRID]
    if len(long_axes) < 2:
        return values.reshape(len(values), -1)
    pieces = []
    for piece in np.array_split(values, min(values.nbytes // _CHUNK_BYTES + 1, len(values))):
        for axis in long_axes:
            starts = np.arange(_GRID) * piece.shape[axis] // _GRID
            piece = np.add.reduceat(piece, starts, axis, np.result_type(values, np.float32))
        pieces.append(piece.reshape(len(piece), -1))
    return np.concatenate(pieces)


class StateFeatures:
    """Numbers are standardised, and discrete values are one-hot."""

    def __init__(self, state: Arrays, columns: Columns) -> None:
        steps = len(next(iter(state.values())))
        self._raw: list[Array] = []
        indices: list[Array] = [np.empty((steps, 0), np.int64)]
        self._choices: list[int] = []
        for name, column in columns.items():
            if column.choices:
                indices.append(state[name].reshape(steps, -1) - (column.starts or 0))
                self._choices += column.choices
            else:
                self._raw.append(pooled(state[name], column))
        self._numbers = np.hstack([np.empty((steps, 0), np.float32), *map(_standardized, self._raw)])
        self._indices = np.hstack(indices)
        self.is_one_category = len(self._choices) == 1 and not self._numbers.shape[1]
        self.size = self._numbers.shape[1] + sum(self._choices)

    def __call__(self, rows: Array) -> list[Array]:
        """Indices of steps [...] -> parts [..., feature], for the caller to concatenate"""
        one_hots = [one_hot(self._indices[rows], self._choices)] if self._choices else []
        return [self._numbers[rows], *one_hots]

    def state_numbers(self, max_states: int) -> Array | None:
        """[step] a number for each distinct state, or None if there are too many."""
        state = np.zeros(len(self._numbers), np.int64)
        for column in (column for values in (self._indices, *self._raw) for column in values.T):
            distinct, value = np.unique(column, return_inverse=True)
            if len(distinct) > max_states:
                return None
            distinct, state = np.unique(state * len(distinct) + value, return_inverse=True)
            if len(distinct) > max_states:
                return None
        return state


class ActionFeatures:
    """Discrete choices are one-hot, and continuous values are standardised by those that were `taken`."""

    def __init__(self, values: ActionValues, taken: Array) -> None:
        self._is_choice, self._first = values.is_choice, values.low[values.is_choice]
        self.branches = (values.high[values.is_choice] - self._first + 1).astype(int).tolist()
        self._mean, self._std = _moments(taken[:, ~values.is_choice])
        self.size = sum(self.branches) + len(self._mean)

    def __call__(self, action: Array) -> Array:
        """[..., value] -> float32 [..., feature]: the choices, then the continuous values"""
        numbers = ((action[..., ~self._is_choice] - self._mean) / self._std).clip(-_CLIP, _CLIP)
        chosen = [one_hot(action[..., self._is_choice] - self._first, self.branches)] if self.branches else []
        return np.concatenate([*chosen, numbers], -1, dtype=np.float32)


def _standardized(values: Array) -> Array:
    """[row, value] -> float32. An offset, such as a timestamp's, is removed before the rounding."""
    (mean, std), result = _moments(values), np.empty(values.shape, np.float32)
    rows = _chunk_rows(values)
    for start in range(0, len(values), rows):
        result[start : start + rows] = ((values[start : start + rows] - mean) / std).clip(-_CLIP, _CLIP)
    return result


def _moments(values: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, from a bounded sample with its outliers clipped.

    Where the rest is constant, the deviation is the column's range, or else 1.
    """
    count = _chunk_rows(values)
    rows = np.random.default_rng(0).integers(len(values), size=count) if len(values) > count else slice(None)
    sample = np.sort(values[rows], axis=0).astype(float)
    outliers = int(_OUTLIER_SHARE * len(sample))
    low, high = sample[outliers], sample[-1 - outliers]
    above, extent = sample.clip(low, high) - low, values.max(0).astype(float) - values.min(0)
    return low + above.mean(0), np.where(high > low, above.std(0), np.where(extent > 0, extent, 1))


def _chunk_rows(values: Array) -> int:
    return max(_CHUNK_BYTES // 8 // max(math.prod(values.shape[1:]), 1), 1)
