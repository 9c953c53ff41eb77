"""What a policy carries from one step to the next, as tensors of fixed shapes that go in and come out.

An exported file works this way, and so does an actor that stays on the learner's device.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distrl.connectors.vectors import join_tensors, one_hot_tensor
from distrl.connectors.views import Views
from distrl.core.arrays import constant
from distrl.core.interfaces import Tensors
from distrl.core.specs import Array, Arrays
from distrl.core.views import BoundView

STARTED = "started"


class EpisodeState:
    """The state during one step. Zeros mark an episode's start, whatever a part's own initial value is.

    With nothing `given`, every row is at its start, and `stored` then shows which tensors there are.
    """

    def __init__(self, given: Mapping[str, Tensor], rows: int) -> None:
        self._given, self.rows = given, rows
        self.stored: Tensors = {}
        self._started = given[STARTED] if STARTED in given else torch.zeros(rows)  # [row]
        self.device = self._started.device

    def previous(self, name: str, first: Tensor) -> Tensor:
        """What the last step stored, or at an episode's start `first`, which is [row or 1, ...]."""
        if name not in self._given:
            return first.expand(self.rows, *first.shape[1:])
        return self.unless_starting(self._given[name], _storable(first)).to(first.dtype)

    def unless_starting(self, values: Tensor, first: Tensor) -> Tensor:
        self._mark_started()
        return torch.where(self._started.reshape(-1, *[1] * (values.dim() - 1)) != 0, values, first)

    def store(self, name: str, values: Tensor) -> None:
        self._mark_started()
        self.stored[name] = _storable(values)

    def _mark_started(self) -> None:
        if STARTED not in self.stored:
            self.stored[STARTED] = torch.ones(self.rows, device=self.device)


def _storable(values: Tensor) -> Tensor:
    """ONNX Runtime cannot choose between tensors of bool."""
    return values.to(torch.uint8) if values.dtype == torch.bool else values


class ViewHistory:
    """Serves views as `Window` does. Each viewed column's last steps are state, oldest first.

    In each step, call `inputs` before the network and `record` after it.
    """

    def __init__(self, views: Views, state: EpisodeState, scalings: Mapping[str, Tensor]) -> None:
        """`scalings` are by column, as `scaling` makes them. The newest apply to earlier steps too."""
        self._plain, self._state, self._scalings = views.plain, state, scalings
        self._views = {name: view for name, view in views.bound.items() if view.acting}
        by_depth = sorted(self._views.values(), key=_depth)
        self._deepest = {view.column: view for view in by_depth}
        self._steps: Tensors = {}  # [row, step, ...]

    def inputs(self, obs: Tensors, rewards: Mapping[str, Tensor]) -> Tensors:
        """From the observation after the connectors, and the `rewards` that came with it."""
        for column, view in self._deepest.items():
            if view.of_observation:
                self._steps[column] = self._extended(column, obs[column], obs[column], _depth(view))
            elif column in rewards:
                nothing = torch.zeros(1, device=self._state.device)
                reward = self._state.unless_starting(rewards[column], nothing)
                self._steps[column] = self._extended(column, reward, nothing, _depth(view) - 1)
            else:
                shape = (view.actions.size,) if column == "action" else view.source.shape
                nothing = torch.zeros(1, _depth(view), *shape, device=self._state.device)
                self._steps[column] = self._state.previous(column, nothing)
        steps = {column: self._scaled(column, one) for column, one in self._steps.items()}
        viewed = {name: _presented(view, steps[view.column]) for name, view in self._views.items()}
        return {name: self._scaled(name, obs[name]) for name in self._plain} | viewed

    def record(self, columns: Tensors) -> None:
        """A column that is never recorded stays zero, and is no part of the state."""
        for column, view in self._deepest.items():
            if column in columns:
                newest = _encoded(view, columns[column])[:, None]
                earlier = [self._steps[column][:, 1:]] if _depth(view) > 1 else []
                self._state.store(column, torch.cat([*earlier, newest], 1))

    def _scaled(self, column: str, values: Tensor) -> Tensor:
        if column not in self._scalings:
            return values
        mean, scale, clip = self._scalings[column].unbind()
        return ((values - mean) * scale).maximum(-clip).minimum(clip)

    def _extended(self, column: str, newest: Tensor, padding: Tensor, earlier: int) -> Tensor:
        """`newest` after the `earlier` steps, which before an episode's start are `padding`."""
        if not earlier:
            return newest[:, None]
        first = padding[:, None].expand(-1, earlier, *padding.shape[1:])
        steps = torch.cat([self._state.previous(column, first), newest[:, None]], 1)
        self._state.store(column, steps[:, 1:])
        return steps


def scaling(mean: Array | float, scale: Array | float, clip: float) -> Array:
    """Stands for (value - mean) * scale, clipped to plus and minus `clip`."""
    return np.array(np.broadcast_arrays(mean, scale, min(clip, float(np.finfo(np.float32).max))), np.float32)


def reward_scalings(views: Views) -> Arrays:
    scales = {view.column: view.scale for view in views.bound.values() if view.scale}
    return {name: scaling(0.0, 1 / one.unit, one.limit / one.unit) for name, one in scales.items()}


def _depth(view: BoundView) -> int:
    return -int(view.shifts.min())


def _encoded(view: BoundView, values: Tensor) -> Tensor:
    """An action's choices become one-hot before they are stored, so that zeros stand for no action."""
    branches = view.actions.branches
    if view.column != "action" or not branches:
        return values.float()
    if not view.actions.continuous:
        return one_hot_tensor(values, branches)
    return join_tensors([one_hot_tensor(values[:, : len(branches)], branches), values[:, len(branches) :]])


def _presented(view: BoundView, steps: Tensor) -> Tensor:
    """The last of `steps` is at the shift 0 for an observation, and at -1 for other columns."""
    indices = view.shifts + int(steps.shape[1]) - view.of_observation
    chosen = steps.index_select(1, constant(indices, steps.new_empty(0, dtype=torch.int64)))
    if not view.is_stack:
        return chosen[:, 0]
    if view.source.kind == "image":
        return chosen.permute(0, 2, 3, 1, 4).reshape(-1, *view.output.shape)
    return chosen
