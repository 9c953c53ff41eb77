"""A network's inputs at any rows of a replay, rebuilt by following the links."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from distrl.compute.inputs import present
from distrl.compute.transfer import Uploader
from distrl.core.interfaces import InputBuilderProtocol, Scaling
from distrl.core.specs import Array, ArraySpec
from distrl.core.views import BoundView
from distrl.replay.buffer import FIRST, LOST, OPEN, STEP, ReplayBuffer

Tensors = dict[str, Tensor]


def viewed_steps(sight: InputBuilderProtocol) -> dict[str, ArraySpec]:
    """The columns beside observations that a replay must hold for the views."""
    views = (view for view in sight.views.values() if view.training and not view.of_observation)
    return {f"raw/{view.column}": view.source.spec for view in views}


def delivered(tensors: Tensors, upload: Uploader) -> Tensors:
    """On the learner's device. Those that the host holds travel in one copy."""
    return tensors | upload.arrays({name: one.numpy() for name, one in tensors.items() if one.is_cpu})


class _Trail(NamedTuple):
    rows: list[Tensor]  # by shift, [point], held at the episode's first and last row
    has_step: list[Tensor]  # by shift, [point]
    is_known: Tensor  # [point] whether the replay holds all of it


class ReplayInputs:
    """With `acting_only` it leaves out the views of the future, which a step's successor need not have.

    Rows are gathered where they are stored, and are scaled and stacked on the device of `upload`.
    """

    def __init__(
        self, buffer: ReplayBuffer, sight: InputBuilderProtocol, upload: Uploader, acting_only: bool
    ) -> None:
        self._buffer, self._sight, self._upload = buffer, sight, upload
        self._views: Mapping[str, BoundView] = {
            name: view for name, view in sight.views.items() if view.training and view.acting >= acting_only
        }
        self.back = max([0, *(-int(view.shifts.min()) for view in self._views.values())])
        # A step is known once the observation after it is.
        self.forth = max([0, *(int(v.shifts.max()) + (not v.of_observation) for v in self._views.values())])
        self._statistics: dict[int, tuple[Scaling, Tensors]] = {}  # as last uploaded

    def can_read(self, rows: Tensor) -> Tensor:
        return self._trail(rows).is_known

    def __call__(self, rows: Tensor | Array) -> Tensors:
        rows = torch.as_tensor(rows)
        inputs = self._shown(rows, list(self._sight.plain))
        return inputs | self._viewed(self._trail(rows)) if self._views else inputs

    def _viewed(self, trail: _Trail) -> Tensors:
        inputs = {}
        for name, view in self._views.items():
            shifts = (self.back + view.shifts).tolist()
            wanted = torch.stack([trail.rows[shift] for shift in shifts], 1)  # [point, shift]
            if view.of_observation:
                values = self._shown(wanted.flatten(), [view.column])[view.column]
                inputs[name] = _stacked(values.unflatten(0, wanted.shape), view)
            else:
                has_step = torch.stack([trail.has_step[shift] for shift in shifts], 1)
                values = wanted.new_empty(len(wanted), *view.output.shape, dtype=torch.float32)
                table = self._buffer.tensors[f"raw/{view.column}"]
                present(view, table, wanted % len(table), has_step, values)
                inputs |= delivered({name: values}, self._upload)
        return inputs

    def _trail(self, rows: Tensor) -> _Trail:
        buffer, kinds = self._buffer, self._buffer.read_kinds(rows)
        trail, has_step, is_known = [rows], [kinds == STEP], kinds != LOST
        for _ in range(self.forth):
            is_known &= kinds != OPEN
            trail.append(torch.where(has_step[-1], buffer.read("next", trail[-1]), trail[-1]))
            kinds = buffer.read_kinds(trail[-1])
            is_known &= kinds != LOST
            has_step.append(kinds == STEP)
        for _ in range(self.back):
            previous = buffer.read("previous", trail[0])
            is_held = buffer.read_kinds(previous) != LOST
            is_known &= is_held | (previous == FIRST)
            trail.insert(0, torch.where(is_held, previous, trail[0]))
            has_step.insert(0, is_held)
        return _Trail(trail, has_step, is_known)

    def _shown(self, rows: Tensor, names: list[str]) -> Tensors:
        """These columns through the connectors that learn, with their current statistics."""
        buffer, scalings = self._buffer, self._sight.scalings()
        if scalings is None and names:  # a user's connector computes on the host, where the replay then is
            stored = buffer.read_all(buffer.observations, rows)
            shown = self._sight.show({name: one.numpy() for name, one in stored.items()})
            return self._upload.arrays({name: shown[name] for name in names})
        obs = delivered(buffer.read_all(names, rows), self._upload)
        for number, scaling in enumerate(scalings or ()):
            if scaling.column in obs:
                sent = self._uploaded(number, scaling)
                obs[scaling.column].sub_(sent["mean"]).mul_(sent["scale"]).clamp_(-scaling.clip, scaling.clip)
        return obs

    def _uploaded(self, number: int, scaling: Scaling) -> Tensors:
        """A normaliser replaces its arrays when it learns, so they go up once for each fragment."""
        if number not in self._statistics or self._statistics[number][0].mean is not scaling.mean:
            sent = self._upload.arrays({"mean": scaling.mean, "scale": scaling.scale})
            self._statistics[number] = scaling, sent
        return self._statistics[number][1]


def _stacked(values: Tensor, view: BoundView) -> Tensor:
    """[point, shift, ...] in the shape that `BoundView.present` gives."""
    if not view.is_stack:
        return values[:, 0]
    return torch.cat(values.unbind(1), -1) if view.source.kind == "image" else values
