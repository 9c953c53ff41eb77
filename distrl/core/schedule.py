"""Values that change over a run."""

from collections.abc import Mapping
from typing import Any

from pydantic import model_serializer, model_validator

from distrl.core.settings import NonNegative, Settings, read_number


class Schedule(Settings):
    """A setting that changes linearly over a run.

    In a config, write `{start: 3e-4, end: 0}`, or a plain number for a constant.

    Attributes:
        start: The value at the first step.
        end: The value when the run reaches its `steps`, and afterwards.
    """

    start: NonNegative
    end: NonNegative

    def at(self, progress: float) -> float:
        """Return the value at a point in the run.

        Args:
            progress: The fraction of the run that is done, from 0 to 1, as `update` receives it.
        """
        return self.start + (self.end - self.start) * min(progress, 1.0)

    @model_validator(mode="before")
    @classmethod
    def _read_constant(cls, value: Any) -> Any:
        if isinstance(value, Mapping | Schedule):
            return value
        value = read_number(value)
        if not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise ValueError("should be a number of 0 or more, or a schedule such as {start: 3e-4, end: 0}")
        return {"start": value, "end": value}

    @model_serializer
    def _write_constant(self) -> float | dict[str, float]:
        return self.start if self.start == self.end else {"start": self.start, "end": self.end}


def advance(progress: float, steps_taken: int, steps_left: int) -> float:
    """Return the progress after another `steps_taken` of the `steps_left`.

    Progress is stored, not derived from the step count, so that schedules do not jump when a run is resumed
    with another length.
    """
    return progress + (1.0 - progress) * min(steps_taken / steps_left, 1.0)
