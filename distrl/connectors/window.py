"""Keeps the recent steps of each running episode, to serve views to an acting policy."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.connectors.normalize import Normalize
from distrl.connectors.pipeline import Pipeline
from distrl.connectors.views import Views
from distrl.core.specs import ALL, Array, Arrays, Index, rows_of, take
from distrl.core.views import BoundView

_NEVER = -2  # a step number that no step follows


class Window:
    """For each step, call `inputs`, then `note` the action and rewards, then `advance` or `clear`.

    Each column has a ring buffer [slot, length, ...], with an episode's step n at the index n % length.
    Observations are kept as a fragment stores them, so that the newest statistics apply to old frames too.
    """

    def __init__(self, views: Views, pipeline: Pipeline, slots: int) -> None:
        self._pipeline = pipeline
        self._plain = views.plain
        self._views = {name: view for name, view in views.bound.items() if view.acting}
        self._slots = np.arange(slots)
        self._age = np.zeros(slots, np.int64)
        self._frames: Arrays = {}
        self._frame_count = 0
        self._rings: Arrays = {}
        for view in self._views.values():
            length = 1 - int(view.shifts.min())
            if view.of_observation:
                self._frame_count = max(self._frame_count, length)
            elif view.column not in self._rings or self._rings[view.column].shape[1] < length:
                self._rings[view.column] = np.zeros((slots, length, *view.source.shape), view.source.dtype)
        # The stacks of consecutive images as last served, and the step of its episode that each was for.
        self._stacks = {
            name: np.zeros((slots, *view.output.shape), view.output.dtype)
            for name, view in self._views.items()
            if _is_image_stack(view) and _is_used_as_stored(view.column, pipeline)
        }
        self._stacked_at = np.full(slots, _NEVER)
        self.has_past = bool(self._views)
        self.noted = frozenset(self._rings)

    def inputs(self, stored: Arrays, slots: Index = ALL) -> Arrays:
        """Returns the model's inputs [slot, ...] for the slots' stored observations [slot, ...]."""
        transformed = self._pipeline.replay(stored)
        inputs = {name: transformed[name] for name in self._plain if name in transformed}
        if not self._views:
            return inputs
        rows, age = self._slots[slots], self._age[slots]
        frames = self._transformed_frames(stored, slots) if self._frame_count else {}
        for name, view in self._views.items():
            if name in self._stacks:
                inputs[name] = stack = _shifted(self._stacks[name][slots], transformed[view.column])
                (stale,) = (self._stacked_at[slots] + 1 != age).nonzero()
                if len(stale):
                    stack[stale] = self._gathered(view, frames, stale, age[stale])
                self._stacks[name][slots] = stack
            elif view.of_observation:
                inputs[name] = self._gathered(view, frames, np.arange(len(rows)), age)
            else:
                ring, steps = self._rings[view.column], age[:, None] + view.shifts
                inputs[name] = view.present(ring[rows[:, None], steps % ring.shape[1]], steps >= 0)
        self._stacked_at[slots] = age
        return inputs

    def note(self, columns: Mapping[str, Any], slots: Index = ALL) -> None:
        for name in self.noted.intersection(columns):
            self._write(self._rings[name], slots, columns[name])

    def advance(self, slots: Index = ALL) -> None:
        self._age[slots] += 1

    def clear(self, slots: Index = ALL) -> None:
        self._age[slots], self._stacked_at[slots] = 0, _NEVER

    def select(self, slots: Array) -> "Window":
        """A copy that has these `slots`, given by index. One may be there several times."""
        selected = copy.copy(self)
        selected._slots, selected._age = np.arange(len(slots)), self._age[slots]
        selected._frames, selected._rings = take(self._frames, slots), take(self._rings, slots)
        selected._stacks, selected._stacked_at = take(self._stacks, slots), self._stacked_at[slots]
        return selected

    def _write(self, ring: Array, slots: Index, values: Any) -> None:
        ring[self._slots[slots], self._age[slots] % ring.shape[1]] = values

    def _gathered(self, view: BoundView, frames: Arrays, rows: Array, age: Array) -> Array:
        """Returns the view for these `rows` of the slots whose ring buffers are in `frames`."""
        indices = np.maximum(age[:, None] + view.shifts, 0) % self._frame_count
        return view.present(frames[view.column][rows[:, None] * self._frame_count + indices])

    def _transformed_frames(self, stored: Arrays, slots: Index) -> Arrays:
        for name, values in stored.items():
            if name not in self._frames:  # filled with a real observation, which every connector can take
                shape = len(self._slots), self._frame_count, *values.shape[1:]
                self._frames[name] = np.full(shape, values[0], values.dtype)
            self._write(self._frames[name], slots, values)
        return self._pipeline.replay({name: rows_of(ring[slots]) for name, ring in self._frames.items()})


def _is_image_stack(view: BoundView) -> bool:
    """Whether the view is the last few frames of an image, such as "-3:0"."""
    is_run = view.shifts.tolist() == list(range(1 - len(view.shifts), 1))
    return view.of_observation and view.source.kind == "image" and is_run


def _is_used_as_stored(column: str, pipeline: Pipeline) -> bool:
    return all(type(one) is Normalize and one.column != column for one in pipeline.replayed)


def _shifted(stacks: Array, newest: Array) -> Array:
    """New stacks [slot, height, width, channel], without their oldest frame and with the `newest`.

    Channels lie last, so moving the whole block along drops each pixel's oldest values. That is one plain
    copy, and ten times as quick as interleaving all the frames again.
    """
    channels, shifted = newest.shape[-1], np.empty(stacks.shape, stacks.dtype)
    shifted.reshape(-1)[:-channels] = stacks.reshape(-1)[channels:]
    for channel in range(-channels, 0):
        shifted[..., channel] = newest[..., channel]
    return shifted
