"""Splits actions for environments' `step`, and checks what `step` and `reset` return."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distrl.core.specs import Array


def unbatched(actions: Any) -> Iterable[Any]:
    """Splits actions [env, ...] into each environment's: an int for Discrete, an array for a Box."""
    if isinstance(actions, dict):
        return (dict(zip(actions, one, strict=True)) for one in unbatched(tuple(actions.values())))
    if isinstance(actions, tuple):
        return zip(*map(unbatched, actions), strict=True)
    if actions.ndim > 1:
        rows: Iterable[Any] = actions
        return rows
    plain: list[int] = actions.tolist()
    return plain if actions.dtype.kind == "i" else map(np.asarray, actions)


class StepError(ValueError):
    """An environment returned something that Gymnasium's interface does not allow."""


def scalars(values: Sequence[Any], name: str) -> Array:
    """Reads one number from each environment as float64 [env]. An array of one element will do."""
    try:
        return np.array(values, np.float64).reshape(len(values))
    except (TypeError, ValueError):
        return np.array([scalar(value, name) for value in values])


def scalar(value: Any, name: str) -> float:
    if type(value) in (float, int):
        return float(value)
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise StepError(f"{name} should be one number, not {reprlib.repr(value)}") from None


def transposed_steps(results: Sequence[Any]) -> tuple[Sequence[Any], Array, Array, Array, Sequence[Any]]:
    """Turns each environment's step into observations, rewards, terminated, truncated and infos."""
    try:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
    except (TypeError, ValueError):
        raise StepError("step() must return (observation, reward, terminated, truncated, info)") from None
    try:
        numbers = np.array((rewards, terminated, truncated), np.float64).reshape(3, len(rewards))
    except (TypeError, ValueError):
        numbers = None
    if numbers is None or np.count_nonzero(np.isnan(numbers)):  # NumPy reads None as NaN
        ends = _flags(terminated, "terminated"), _flags(truncated, "truncated")
        return observations, scalars(rewards, "a reward"), *ends, infos
    flags = numbers.astype(bool)
    return observations, numbers[0], flags[1], flags[2], infos


def batched_flags(values: Any, count: int, name: str) -> Array:
    """Reads a vector environment's flags as bool [env]. One value stands for all environments."""
    if type(values) is np.ndarray and values.dtype == bool and values.shape == (count,):
        return values
    each = np.ravel(np.array(values, object)).tolist()
    if len(each) not in (1, count):
        raise StepError(f"the vector form's {name} has {len(each)} values for {count} environments")
    return np.resize(_flags(each, name), count)


def _flags(values: Sequence[Any], name: str) -> Array:
    """None is false, as in Gymnasium's own `if terminated or truncated`."""
    numbers = scalars([False if value is None else value for value in values], name)
    if np.isnan(numbers).any():
        raise StepError(f"{name} should be true or false, not NaN")
    return numbers.astype(bool)


def checked_reset(result: Any) -> tuple[Any, dict[Any, Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise StepError("reset() must return (observation, info)")
    return result
