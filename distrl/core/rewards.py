"""Reward signals: their section of a config, the unit to learn each in, and a limit on outliers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import numpy as np
from pydantic import Field, model_validator

from distrl.core.parameters import prefixed, section
from distrl.core.settings import Fraction, Number, Settings
from distrl.core.specs import Array, Arrays

MAX_SIGNALS = 16

SignalName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]


class Signal(Settings):
    """In a config, a number alone is the weight."""

    weight: Number | None = None
    """Of the signal's advantages in their sum.
    Default: 1, unless its connector says otherwise.
    """
    gamma: Fraction | None = None
    """The signal's own discount.
    Default: the run's.
    """
    episodic: bool | None = None
    """If false, a termination bootstraps like a time limit, so ending an episode forfeits nothing.
    Default: true, unless its connector says otherwise.
    """
    info: str | None = None
    """Its key in a step's info. Dots lead into nested dicts.
    Default: the signal's name.
    """

    @model_validator(mode="before")
    @classmethod
    def _read_weight_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Signal) else {} if value is None else {"weight": value}


if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", Array, "Tensor")

_DRIFT = 2.0  # by this factor the size may move before the unit follows
_LIMIT_IN_SIZES = 3.0
_NO_LIMIT = float(np.finfo(np.float32).max)
_WINDOW_STEPS = 256
_FEW_REWARDS = 4  # the largest of a first batch, which may be wild
_ENOUGH_REWARDS = 20  # in a first batch, to tell their size without those
_STORED = ("unit", "limit", "_confirmed", "_first", "_open", "_previous", "_earlier", "_open_steps")


class RewardScale:
    """A reward's size is confirmed when it has come twice, with a window of steps in between.

    So a rare prize counts in full from its second time on, and one wild value never sets the scale.
    """

    def __init__(self, size_in_units: float = 1.0) -> None:
        self._size_in_units = size_in_units
        self.unit, self.limit = 1.0, _LIMIT_IN_SIZES
        self._is_raw = False
        self._confirmed = self._first = 0.0
        # The largest reward of the open window, of the one before it, and of all earlier ones.
        self._open = self._previous = self._earlier = 0.0
        self._open_steps = 0.0

    @property
    def size(self) -> float:
        """Of the largest rewards. 0 while all have been zero."""
        return self._confirmed or self._first

    def add(self, rewards: Array) -> None:
        """rewards: [step]"""
        if self._is_raw:
            return
        sizes, had_paid = np.abs(rewards), bool(self.size)
        largest = float(sizes.max(initial=0))
        if largest and not had_paid:
            paid = sizes[sizes > 0]
            share = np.clip(1 - _FEW_REWARDS / len(paid), 0.9, 0.98)
            self._first = float(np.quantile(paid, share, method="lower"))
            self._confirmed = self._first * (len(paid) >= _ENOUGH_REWARDS)
        self._confirmed = max(self._confirmed, min(largest, self._earlier))
        self._open, self._open_steps = max(self._open, largest), self._open_steps + len(rewards)
        if self._open_steps >= _WINDOW_STEPS:
            self._earlier, self._previous = max(self._earlier, self._previous), self._open
            self._open = self._open_steps = 0.0
        if self.size:
            self.limit = min(_LIMIT_IN_SIZES * self.size, _NO_LIMIT)
            unit = self.size / self._size_in_units
            if not (had_paid and 1 / _DRIFT <= unit / self.unit <= _DRIFT):
                self.unit = unit

    def scaled(self, rewards: Values) -> Values:
        scaled: Values = rewards.clip(-self.limit, self.limit) / self.unit
        return scaled

    def state(self) -> Arrays:
        return {} if self._is_raw else {name.lstrip("_"): np.array(getattr(self, name)) for name in _STORED}

    def load(self, state: Arrays) -> None:
        """Networks that come without this state have learned from raw rewards, and go on doing so."""
        self._is_raw = not state
        if self._is_raw:
            self.unit, self.limit, self._confirmed = 1.0, _NO_LIMIT, 1.0
            return
        for name in _STORED:
            setattr(self, name, float(state[name.lstrip("_")]))
        if min(self.unit, self.limit) <= 0:
            raise ValueError("a reward's unit and limit should be positive")


def scales_state(scales: Mapping[str, RewardScale]) -> Arrays:
    """Of the scales by reward column."""
    state: Arrays = {}
    for name, scale in scales.items():
        state |= prefixed(_key(name), scale.state())
    return state


def load_scales(scales: Mapping[str, RewardScale], state: Arrays) -> None:
    for name, scale in scales.items():
        scale.load(section(_key(name), state))


def _key(column: str) -> str:
    return f"scales/{column.replace('/', '.')}"
