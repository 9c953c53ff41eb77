"""Connectors that turn a policy's actions into the environment's."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.connectors.connector import Connector
from distrl.core.action_values import centre_and_radius
from distrl.core.arrays import constant
from distrl.core.errors import InputError
from distrl.core.interfaces import Tensors
from distrl.core.spaces import (
    ActionLayout,
    Actions,
    BoxActions,
    DiscreteActions,
    MultiDiscreteActions,
    NestedActions,
)
from distrl.core.specs import Array, Arrays, Columns

if TYPE_CHECKING:
    from torch import Tensor

_Leaf = DiscreteActions | MultiDiscreteActions | BoxActions
_Build = Callable[[Any], Any]  # from [env, value]


class Clip(Connector):
    """Clips continuous values to their bounds."""

    def setup(self, columns: Columns) -> Columns:
        if self.actions is not None:
            layout = ActionLayout.of(self.actions)
            if not layout.continuous:
                raise InputError(
                    "The actions are all discrete. Remove clip and unsquash from the connectors."
                )
            free = np.full(len(layout.branches), np.inf)
            self._low, self._high = np.append(-free, layout.low), np.append(free, layout.high)
            bounds = np.stack([self._low, self._high])
            with np.errstate(over="ignore"):  # actions are float32, and clip faster to such bounds
                short = bounds.astype(np.float32)
            self._bounds = tuple(short if (short == bounds).all() else bounds)
        return columns

    def action(self, actions: Array, carry: Arrays) -> Any:
        low, high = self._bounds
        return np.minimum(np.maximum(actions, low), high)

    def export_action(self, actions: "Tensor", carry: Tensors) -> Any:
        return actions.maximum(constant(self._low, actions)).minimum(constant(self._high, actions))


class Unsquash(Clip):
    """Maps [-1, 1] to the bounds of each continuous value that has two, and clips."""

    def setup(self, columns: Columns) -> Columns:
        super().setup(columns)
        if self.actions is not None:
            self._centre, self._radius = centre_and_radius(self._low, self._high)
            self._only_clips = bool((self._radius == 1).all() and not self._centre.any())
        return columns

    def action(self, actions: Array, carry: Arrays) -> Any:
        return super().action(actions if self._only_clips else actions * self._radius + self._centre, carry)

    def export_action(self, actions: "Tensor", carry: Tensors) -> Any:
        stretched = actions * constant(self._radius, actions) + constant(self._centre, actions)
        return super().export_action(stretched, carry)


class Rebuild(Connector):
    """Gives actions the nesting, shapes, types and offsets of the action space. Leaves are [env, ...]."""

    def setup(self, columns: Columns) -> Columns:
        if self.actions is not None:
            first_continuous = len(ActionLayout.of(self.actions).branches)
            self._build, self._export = (
                _builder(self.actions, leaf, itertools.count(), itertools.count(first_continuous))
                for leaf in (_array_leaf, _tensor_leaf)
            )
        return columns

    def action(self, actions: Array, carry: Arrays) -> Any:
        return self._build(actions if actions.ndim == 2 else actions[:, None])

    def export_action(self, actions: "Tensor", carry: Tensors) -> Any:
        return self._export(actions if actions.ndim == 2 else actions[:, None])


def _builder(
    space: Actions, leaf: Callable[[_Leaf, slice], _Build], choices: Iterator[int], continuous: Iterator[int]
) -> _Build:
    """The iterators give the next free column of the discrete values, and of the continuous ones."""
    if isinstance(space, NestedActions):
        parts, keys = [_builder(part, leaf, choices, continuous) for part in space.parts], space.keys
        if keys is None:
            return lambda flat: tuple(part(flat) for part in parts)
        return lambda flat: {key: part(flat) for key, part in zip(keys, parts, strict=True)}
    count = 1 if isinstance(space, DiscreteActions) else math.prod(space.shape)
    taken = list(itertools.islice(continuous if isinstance(space, BoxActions) else choices, count))
    return leaf(space, slice(taken[0], taken[-1] + 1) if taken else slice(0))


def _array_leaf(space: _Leaf, columns: slice) -> _Build:
    if isinstance(space, DiscreteActions):
        column, start = columns.start, space.start
        return lambda flat: flat[:, column].astype(np.int64) + start
    shape, dtype = space.shape, space.dtype
    if isinstance(space, BoxActions):
        return lambda flat: flat[:, columns].astype(dtype).reshape(len(flat), *shape)
    starts = np.array(space.starts)
    return lambda flat: (flat[:, columns] + starts).astype(dtype).reshape(len(flat), *shape)


def _tensor_leaf(space: _Leaf, columns: slice) -> _Build:
    """Choices are int64, and continuous values keep their type."""

    def build(flat: "Tensor") -> "Tensor":
        if isinstance(space, DiscreteActions):
            return flat[:, columns.start].long() + space.start
        values = flat[:, columns]
        if not isinstance(space, BoxActions):
            values = values.long()
            values = values + constant(space.starts, values)
        return values.reshape(flat.shape[0], *space.shape)

    return build
