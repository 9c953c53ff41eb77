"""Views: inputs of a network that are columns of the episode, shifted in time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import field_validator, model_validator

from distrl.core.rewards import RewardScale
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout
from distrl.core.specs import Array, Column, Columns, is_observation, one_hot

MAX_PAST = 1024
MAX_FUTURE = 64

_RANGE = re.compile(r"([-+]?\d{1,9}):([-+]?\d{1,9})(?::\+?(\d{1,9}))?")


def parse_shifts(shift: int | str | tuple[int, ...]) -> tuple[int, ...]:
    """A range `first:last:step` includes its last value, if the step reaches it."""
    shifts: tuple[int, ...] | range = ()
    if not isinstance(shift, str):
        shifts = (shift,) if isinstance(shift, int) else shift
    elif (match := _RANGE.fullmatch(shift.replace(" ", ""))) and int(match[3] or 1):
        shifts = range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    if not shifts:
        raise ValueError("should be a shift such as -1, a list of them, or a rising range such as '-3:0'")
    if len(shifts) > MAX_PAST + MAX_FUTURE + 1 or not -MAX_PAST <= min(shifts) <= max(shifts) <= MAX_FUTURE:
        raise ValueError(f"should stay between -{MAX_PAST} and {MAX_FUTURE}")
    return tuple(shifts)


class View(Settings):
    """One entry under `views`. A shift alone means a view of the column with the view's name."""

    column: str | None = None
    """The column to read. This is an observation [column](connectors.md#columns) after the connectors, or one
    of `action`, `reward`, `reward/NAME`, `log_prob`, `terminated`, `truncated`, `valid` (1 within the
    episode) and `action_mask`.
    Default: the view's name.
    """
    shift: int | tuple[int, ...] | str = 0
    """The steps to read, relative to the current one, from -1,024 to 64. Give a number, a list or an
    inclusive range: `"-2:0"` is [-2, -1, 0], `"-4:0:2"` is [-4, -2, 0] and `"-3:0:2"` is [-3, -1].
    """
    use: Literal["acting", "training", "both"] | None = None
    """Whether the network gets the view when it acts, when it trains, or both.
    Default: `training` if the view looks ahead, otherwise `both`.
    """

    @property
    def shifts(self) -> tuple[int, ...]:
        return parse_shifts(self.shift)

    @model_validator(mode="before")
    @classmethod
    def _read_shift_alone(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | View) else {"shift": value}

    @field_validator("shift", mode="before")
    @classmethod
    def _check_shift(cls, shift: Any) -> Any:
        if isinstance(shift, str) and re.fullmatch(r"[-+]?\d{1,9}", shift):
            shift = int(shift)
        is_list = isinstance(shift, list | tuple) and all(type(one) is int for one in shift)
        parse_shifts(tuple(shift) if is_list else shift if type(shift) in (int, str) else ())
        return shift


@dataclass(frozen=True)
class Inputs:
    """What a model is given, by name, when it acts and when it trains."""

    acting: Columns
    training: Columns


@dataclass(frozen=True)
class BoundView:
    """A view that has been checked against a run's columns."""

    column: str
    source: Column
    shifts: Array
    is_stack: bool  # a list or range has an axis for its shifts; an image gets more channels instead
    acting: bool
    training: bool
    actions: ActionLayout
    scale: RewardScale | None  # for a view of rewards

    @property
    def of_observation(self) -> bool:
        return is_observation(self.column)

    @property
    def output(self) -> Column:
        source = Column((self.actions.size,)) if self.column == "action" else self.source
        if not self.of_observation:
            source = Column(source.shape)
        if not self.is_stack:
            return source
        if source.kind == "image":
            return replace(source, shape=(*source.shape[:2], source.shape[2] * len(self.shifts)))
        return replace(source, shape=(len(self.shifts), *source.shape))

    def present(self, values: Array, in_episode: Array | None = None) -> Array:
        """Turn values [row, shift, ...] into the input, with zeros where `in_episode` is false."""
        if self.column == "action" and self.actions.branches:
            flat, split = values.reshape(*values.shape[:2], -1), len(self.actions.branches)
            values = np.concatenate(
                [one_hot(flat[..., :split], self.actions.branches), flat[..., split:]], -1
            )
        if self.scale:
            values = self.scale.scaled(values)
        if in_episode is not None:
            values = values.astype(np.float32)
            values[~in_episode] = 0
        if not self.is_stack:
            return values[:, 0]
        if self.source.kind == "image":  # frame by frame is several times quicker than one transposition
            return np.concatenate(list(values.swapaxes(0, 1)), axis=-1)
        return values
