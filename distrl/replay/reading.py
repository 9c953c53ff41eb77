"""A model's inputs at any rows of a ring, rebuilt by following the links."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.core.interfaces import Sight
from distrl.core.specs import Array, ArraySpec
from distrl.core.views import BoundView
from distrl.replay.buffer import FIRST, LOST, OPEN, STEP, ReplayBuffer

Tensors = dict[str, Tensor]


def viewed_steps(sight: Sight) -> dict[str, ArraySpec]:
    """The columns beside observations that a ring must hold for the views."""
    views = (view for view in sight.views.values() if view.training and not view.of_observation)
    return {f"raw/{view.column}": view.source.spec for view in views}


class _Trail(NamedTuple):
    rows: Array  # [point, shift], held at the episode's first and last row
    has_step: Array  # [point, shift]
    is_known: Array  # [point] whether the ring holds all of it


class Reader:
    """With `acting_only` it leaves out the views of the future, which a step's successor need not have."""

    def __init__(
        self, ring: ReplayBuffer, sight: Sight, upload: Callable[[Array], Tensor], acting_only: bool
    ) -> None:
        self._ring, self._sight, self._upload = ring, sight, upload
        self._views: Mapping[str, BoundView] = {
            name: view for name, view in sight.views.items() if view.training and view.acting >= acting_only
        }
        self._back = max([0, *(-int(view.shifts.min()) for view in self._views.values())])
        # A step is known once the observation after it is.
        self._forth = max([0, *(int(v.shifts.max()) + (not v.of_observation) for v in self._views.values())])

    def can_read(self, rows: Array) -> Array:
        return self._trail(rows).is_known if self._views else self._ring.kinds(rows) != LOST

    def __call__(self, rows: Array) -> Tensors:
        inputs = {}
        if self._sight.plain:
            shown = self._shown(rows)
            inputs = {name: shown[name] for name in self._sight.plain}
        return inputs | self._viewed(self._trail(rows)) if self._views else inputs

    def _viewed(self, trail: _Trail) -> Tensors:
        inputs = {}
        for name, view in self._views.items():
            wanted = trail.rows[:, self._back + view.shifts]
            if view.of_observation:
                frames = self._shown(wanted.ravel())[view.column].unflatten(0, wanted.shape)
                inputs[name] = _stacked(frames, view)
            else:
                values = self._ring.get(f"raw/{view.column}", wanted)
                shifted = view.present(values, trail.has_step[:, self._back + view.shifts])
                inputs[name] = self._upload(np.ascontiguousarray(shifted))
        return inputs

    def _trail(self, rows: Array) -> _Trail:
        ring, kinds = self._ring, self._ring.kinds(rows)
        trail, has_step, is_known = [rows], [kinds == STEP], kinds != LOST
        for _ in range(self._forth):
            is_known &= kinds != OPEN
            trail.append(np.where(has_step[-1], ring.get("next", trail[-1]), trail[-1]))
            kinds = ring.kinds(trail[-1])
            is_known &= kinds != LOST
            has_step.append(kinds == STEP)
        for _ in range(self._back):
            previous = ring.get("previous", trail[0])
            is_held = ring.kinds(previous) != LOST
            is_known &= is_held | (previous == FIRST)
            trail.insert(0, np.where(is_held, previous, trail[0]))
            has_step.insert(0, is_held)
        return _Trail(np.stack(trail, 1), np.stack(has_step, 1), is_known)

    def _shown(self, rows: Array) -> Tensors:
        """Through the connectors that learn, with the statistics of the day."""
        places, upload = self._upload(self._ring.places(rows)), self._upload
        obs = {
            name: one.index_select(0, places.to(one.device)) for name, one in self._ring.observations.items()
        }
        scalings = self._sight.scalings()
        if scalings is None:  # a user's connector computes on the host
            shown = self._sight.show({name: tensor.cpu().numpy() for name, tensor in obs.items()})
            return {name: upload(np.require(one, requirements=["C", "W"])) for name, one in shown.items()}
        obs = {name: upload(one.numpy()) if one.is_cpu else one for name, one in obs.items()}
        for name, mean, scale, clip in scalings:
            obs[name] = obs[name].sub_(upload(mean)).mul_(upload(scale)).clamp_(-clip, clip)
        return obs


def _stacked(frames: Tensor, view: BoundView) -> Tensor:
    """`BoundView.present`, for frames [point, shift, ...] on a device."""
    if not view.is_stack:
        return frames[:, 0]
    return torch.cat(frames.unbind(1), -1) if view.source.kind == "image" else frames
