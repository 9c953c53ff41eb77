"""Descriptions of arrays, and the column names that all parts share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Arrays = dict[str, Array]
Index = Array | slice  # picks rows

ALL = slice(None)
PLAYERS = ("player_0", "player_1")  # of a game, in the order of their first moves
MASK = "action_mask"  # [env, action] bool: the legal choices of each discrete branch, side by side
CRITIC = "state/critic"  # [env, value]: the observations that `critic_keys` names, as one vector
CENTRAL = "obs/<central>"  # [env, value]: a central critic's input, which becomes a part of `CRITIC`
# [env]: an optional column of `explore`, which a recording hands to `retrace` among the inputs
EXPLORATION = "exploration"


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def batched(self, *leading: int) -> "ArraySpec":
        return ArraySpec((*leading, *self.shape), self.dtype)


@dataclass(frozen=True)
class Column:
    """Describes a named array by what it holds for one environment at one step.

    The arrays themselves have further leading axes, such as `[env]` or `[time, env]`. A connector's `setup`
    gets and returns a dict of these. A new column of three axes that it returns is taken for an image.

    Attributes:
        shape: The shape, without the time and environment axes.
        dtype: The name of the NumPy dtype. A connector may give float32, uint8, int64 or bool.
        choices: For discrete values, the number of choices of each element. Otherwise empty.
        starts: For discrete values, the lowest value of each element.
        peak: For a Box with two or more axes, the value that stands for full brightness, or 0 if it is
            unknown. Otherwise `None`. The network divides an image by it.
        kind: How the column reaches the network. The `preprocess` connector joins all `"vector"` columns into
            one. An `"image"` `[height, width, channel]` and an `"array"` of any shape stay as they are.

    Example:
        ```python
        Column((3,))  # three floats
        Column((84, 84, 1), "uint8")  # a grey image
        ```
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    choices: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    peak: float | None = None
    kind: Literal["vector", "image", "array"] = "vector"

    @property
    def size(self) -> int:
        """The length as a flat vector, with discrete values one-hot."""
        return sum(self.choices) if self.choices else math.prod(self.shape)

    @property
    def scale(self) -> float:
        """The factor that brings an image's values into [0, 1]. It is 1 for other kinds."""
        return 1 / (self.peak or (255 if self.dtype == "uint8" else 1)) if self.kind == "image" else 1.0

    @property
    def can_be_normalized(self) -> bool:
        """Whether the column is float32, and is not an image with a known `peak`."""
        return self.dtype == "float32" and not (self.kind == "image" and self.peak)

    @property
    def spec(self) -> ArraySpec:
        """The shape and dtype alone."""
        return ArraySpec(self.shape, self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Columns = dict[str, Column]


def is_observation(name: str) -> bool:
    return name == "obs" or name.startswith("obs/")


def signal_column(signal: str) -> str:
    """The column of a reward signal. The environment's own reward is the signal `env`."""
    return "reward" if signal == "env" else f"reward/{signal}"


def take(arrays: Mapping[str, Array], rows: Index) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def rows_of(array: Array) -> Array:
    """[time, env, ...] to [row, ...]."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def one_hot(indices: Array, choices: Sequence[int]) -> Array:
    """indices [..., element], each from zero -> float32 [..., sum of choices]"""
    element = np.repeat(np.arange(len(choices)), choices)
    choice = np.arange(len(element)) - np.repeat(np.cumsum(choices) - choices, choices)
    encoded: Array = (indices if len(choices) == 1 else indices[..., element]) == choice
    return encoded.astype(np.float32)
