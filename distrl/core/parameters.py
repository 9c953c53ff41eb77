"""The policy's weights as the learner publishes them, and operations on saved state, as for `init_from`."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from distrl.core.specs import Array, Arrays

Value = TypeVar("Value")  # an array or a tensor

MAX_OPPONENTS = 256  # past versions in the pool of self-play
SEEN_REWARDS = "paid"  # the prefix of saved state that is only valid while the rewards stay the same
_NETWORKS = re.compile(r"(^|/)(weights|constants|target)/")  # as a `FlatOptimizer` and its target store them


class Weights:
    """One flat buffer, with the names and shapes of the tensors in it, in order."""

    is_ready = True  # false where reading `flat` or `is_finite` may wait for a device
    # Waits for the part of the learning half's state that holds this version's critic. Actors never get it.
    critic: Callable[[], Arrays] = dict

    def __init__(self, flat: Array, layout: Mapping[str, Sequence[int]]) -> None:
        self._flat, self.layout = flat, layout

    @property
    def flat(self) -> Array:
        return self._flat

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.flat).all())

    def named(self) -> Arrays:
        views, start = {}, 0
        for name, shape in self.layout.items():
            end = start + math.prod(shape)
            views[name] = self.flat[start:end].reshape(shape)
            start = end
        return views

    @staticmethod
    def of(arrays: Arrays) -> "Weights":
        """The inverse of `named`."""
        flat = np.concatenate([array.ravel() for array in arrays.values()])
        return Weights(flat, {name: array.shape for name, array in arrays.items()})


class JoinedWeights(Weights):
    """The weights of several policies. Each one's names begin with its key in `parts`."""

    def __init__(self, parts: Mapping[str, Weights]) -> None:
        self._parts, self.is_ready = parts, all(one.is_ready for one in parts.values())
        self.layout = {
            head + name: shape for head, one in parts.items() for name, shape in one.layout.items()
        }

    @functools.cached_property
    def flat(self) -> Array:
        return np.concatenate([one.flat for one in self._parts.values()])


@dataclass(frozen=True)
class Parameters:
    """A policy version: its weights, with the connector statistics that belong to them."""

    version: int
    weights: Weights
    statistics: Arrays
    opponents: Sequence["PastVersion"] = ()  # in self-play


class PastVersion(NamedTuple):
    parameters: Parameters
    share: float  # of the games against past versions


def with_shape(arrays: Arrays, name: str, shape: Sequence[int]) -> Array:
    """Return `arrays[name]` after checking its shape, since a wrong one might silently be broadcast."""
    if arrays[name].shape != tuple(shape):
        raise ValueError(f"{name!r} has the shape {list(arrays[name].shape)}, not {list(shape)}")
    return arrays[name]


def prefixed(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def section(prefix: str, arrays: Mapping[str, Value]) -> dict[str, Value]:
    """The inverse of `prefixed`."""
    head = f"{prefix}/"
    return {name.removeprefix(head): array for name, array in arrays.items() if name.startswith(head)}


class ShapeMismatch(Exception):
    """Says how the old run's arrays differ from those that the new run needs."""


def with_networks_of(old: Arrays, fresh: Arrays) -> Arrays:
    """Return the state `fresh` with the network weights of `old`, but not its optimiser's moments."""
    had, needed = ({name: one[name] for name in filter(_NETWORKS.search, one)} for one in (old, fresh))
    require_same_shapes(had, needed)
    return fresh | had


def require_same_shapes(old: Arrays, new: Arrays) -> None:
    for name in new | old:
        there, here = (list(one[name].shape) if name in one else "absent" for one in (old, new))
        if there != here:
            raise ShapeMismatch(f"{name} is {there} there and {here} here")
