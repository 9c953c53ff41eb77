"""Views in an exported file. Where `Window` has rings, each column's last steps are state, oldest first."""

from collections.abc import Mapping

import torch
from torch import Tensor

from distrl.connectors.tensors import joined, one_hot
from distrl.connectors.views import Views
from distrl.core.interfaces import Tensors
from distrl.core.views import BoundView
from distrl.export.state import State


class Past:
    """For one step: call `inputs`, then `note` what was done."""

    def __init__(self, views: Views, state: State) -> None:
        self._plain, self._state = views.plain, state
        self._views = {name: view for name, view in views.bound.items() if view.acting}
        by_reach = sorted(self._views.values(), key=_reach)
        self._deepest = {view.column: view for view in by_reach}
        self._steps: Tensors = {}  # [row, step, ...]

    def inputs(self, shown: Tensors, rewards: Mapping[str, Tensor]) -> Tensors:
        """From the observation after the connectors, and the `rewards` that came with it."""
        for column, view in self._deepest.items():
            if view.of_observation:
                self._steps[column] = self._extended(column, shown[column], shown[column], _reach(view))
            elif column in rewards:
                nothing = torch.zeros(1)
                paid = self._state.unless_starting(rewards[column], nothing)
                self._steps[column] = self._extended(column, paid, nothing, _reach(view) - 1)
            else:
                shape = (view.actions.size,) if column == "action" else view.source.shape
                self._steps[column] = self._state.recall(column, torch.zeros(1, _reach(view), *shape))
        viewed = {name: _presented(view, self._steps[view.column]) for name, view in self._views.items()}
        return {name: shown[name] for name in self._plain} | viewed

    def note(self, columns: Tensors) -> None:
        """A column that is never noted stays zero, and is no part of the state."""
        for column, view in self._deepest.items():
            if column in columns:
                newest = _encoded(view, columns[column])[:, None]
                earlier = [self._steps[column][:, 1:]] if _reach(view) > 1 else []
                self._state.keep(column, torch.cat([*earlier, newest], 1))

    def _extended(self, column: str, newest: Tensor, padding: Tensor, earlier: int) -> Tensor:
        """`newest` after the `earlier` steps, which before an episode's start are `padding`."""
        if not earlier:
            return newest[:, None]
        first = padding[:, None].expand(-1, earlier, *padding.shape[1:])
        steps = torch.cat([self._state.recall(column, first), newest[:, None]], 1)
        self._state.keep(column, steps[:, 1:])
        return steps


def _reach(view: BoundView) -> int:
    return -int(view.shifts.min())


def _encoded(view: BoundView, values: Tensor) -> Tensor:
    """An action's choices become one-hot before they are kept, so that zeros stand for no action."""
    branches = view.actions.branches
    if view.column != "action" or not branches:
        return values.float()
    if not view.actions.continuous:
        return one_hot(values, branches)
    return joined([one_hot(values[:, : len(branches)], branches), values[:, len(branches) :]])


def _presented(view: BoundView, steps: Tensor) -> Tensor:
    """The last of `steps` is at the shift 0 for an observation, and at -1 for other columns."""
    chosen = steps.index_select(1, torch.tensor(view.shifts + int(steps.shape[1]) - view.of_observation))
    if not view.is_stack:
        return chosen[:, 0]
    if view.source.kind == "image":
        return chosen.permute(0, 2, 3, 1, 4).reshape(-1, *view.output.shape)
    return chosen
