"""Checks on what an environment's `step` and `reset` return."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core.specs import Array


class StepError(ValueError):
    """An environment returned something that Gymnasium's interface does not allow."""


def scalars(values: Sequence[Any], name: str) -> Array:
    """One number from each environment. An array of one element will do, as arithmetic on actions gives."""
    try:
        return np.array(values, np.float64).reshape(len(values))
    except (TypeError, ValueError):
        return np.array([_scalar(value, name) for value in values])


def _scalar(value: Any, name: str) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise StepError(f"{name} should be one number, not {reprlib.repr(value)}") from None


def transposed_steps(results: Sequence[Any]) -> tuple[Sequence[Any], Array, Array, Array, Sequence[Any]]:
    """Each environment's step result, to observations, rewards, terminated, truncated and infos."""
    try:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
    except (TypeError, ValueError):
        raise StepError("step() must return (observation, reward, terminated, truncated, info)") from None
    flags = scalars(terminated, "terminated") != 0, scalars(truncated, "truncated") != 0
    return observations, scalars(rewards, "a reward"), *flags, infos


def checked_start(result: Any) -> tuple[Any, dict[Any, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise StepError("reset() must return (observation, info)")
    return result
