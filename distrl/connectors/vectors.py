"""Connectors that join the leaves of a nested observation into one vector."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from distrl.connectors.connector import Connector
from distrl.core.arrays import constant
from distrl.core.errors import InputError, suggest
from distrl.core.interfaces import Tensors
from distrl.core.specs import Array, Arrays, Column, Columns, one_hot

if TYPE_CHECKING:
    from torch import Tensor


def chosen_columns(connector: str, keys: Sequence[str], among: Mapping[str, Column]) -> list[str]:
    """Returns the names of the columns that `keys` choose. A key may leave out the prefix `obs/`."""
    names = [key if key in among else f"obs/{key}" for key in keys]
    for key, name in zip(keys, names, strict=True):
        if name not in among:
            raise InputError(
                f"The connector '{connector}' cannot work on '{key}'.{suggest(name, among)} At its place in "
                f"the list it can on: {', '.join(among) or 'no column'}."
            )
    return names


class Preprocess(Connector):
    """Joins all columns but images and arrays into the float32 vector `obs`. Discrete ones become one-hot."""

    def setup(self, columns: Columns) -> Columns:
        self._joined = {name: column for name, column in columns.items() if column.kind == "vector"}
        # `obs` names the vector, so an image of that name moves aside when there are both.
        self._kept = {
            name: "obs/image" if name == "obs" and self._joined else name
            for name in columns
            if name not in self._joined
        }
        size = sum(column.size for column in self._joined.values())
        vector = {"obs": Column((size,))} if size else {}
        self._is_needed = columns != vector
        return vector | {new: columns[old] for old, new in self._kept.items()}

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        if not self._is_needed:
            return obs
        pieces = [_as_vector(obs[name], column) for name, column in self._joined.items() if column.size]
        if len(pieces) > 1:
            pieces = [np.concatenate(pieces, axis=1, dtype=np.float32)]
        vector = {"obs": np.ascontiguousarray(pieces[0], np.float32)} if pieces else {}
        return vector | {new: obs[old] for old, new in self._kept.items()}

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        pieces = [
            one_hot_tensor(obs[name], column.choices, column.starts) if column.choices else obs[name]
            for name, column in self._joined.items()
            if column.size
        ]
        vector = {"obs": join_tensors(pieces)} if pieces else {}
        return vector | {new: obs[old] for old, new in self._kept.items()}


class Flatten(Connector):
    """Joins all columns into `obs` without one-hot coding. With `keys`, it flattens each of those."""

    def __init__(self, keys: list[str] | None = None) -> None:
        self._keys = keys

    def setup(self, columns: Columns) -> Columns:
        self._names = list(columns) if self._keys is None else chosen_columns("flatten", self._keys, columns)
        sizes = {name: math.prod(columns[name].shape) for name in self._names}
        if self._keys is None:
            return {"obs": Column((sum(sizes.values()),))}
        return columns | {name: Column((size,)) for name, size in sizes.items()}

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        flat = {name: obs[name].reshape(len(obs[name]), -1).astype(np.float32) for name in self._names}
        return {"obs": np.concatenate(list(flat.values()), axis=1)} if self._keys is None else obs | flat

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        if self._keys is None:
            return {"obs": join_tensors([obs[name] for name in self._names])}
        return obs | {name: join_tensors([obs[name]]) for name in self._names}


def _as_vector(values: Array, column: Column) -> Array:
    flat = values.reshape(len(values), math.prod(column.shape))
    return one_hot(flat - (column.starts or 0), column.choices) if column.choices else flat


def join_tensors(pieces: Sequence["Tensor"]) -> "Tensor":
    """Each [row, ...] -> float32 [row, value]"""
    import torch  # actors do without it

    flat = [piece.reshape(piece.shape[0], -1).float() for piece in pieces]
    return torch.cat(flat, 1) if len(flat) > 1 else flat[0]


def one_hot_tensor(values: "Tensor", choices: Sequence[int], starts: Sequence[int] = ()) -> "Tensor":
    """values [row, ...] with an element for each of `choices` -> float32 [row, sum of choices]"""
    whole = values.reshape(-1, len(choices)).long()
    element = constant(np.repeat(np.arange(len(choices)), choices), whole)
    ranges = zip(starts or [0] * len(choices), choices, strict=True)
    meant = constant(np.concatenate([start + np.arange(size) for start, size in ranges]), whole)
    return (whole.index_select(1, element) == meant).float()
