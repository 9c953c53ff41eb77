"""Keeps the digits of observations that float32 would lose."""

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.datasets.episodes import Episodes

_FLOAT32_EXACT = 2.0**24  # float32 holds every whole number up to here
_HARMLESS_ROUNDING = 1e-5  # as a share of a column's range
_HARMFUL_ROUNDING = 1e-3


def narrowed(values: Array) -> Array:
    """[step, ...] as float32, which networks take, unless that would change what a column says."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore", invalid="ignore"):  # such values are refused later
        size, spread = _size_and_range(values)
        is_kept = (size <= _FLOAT32_EXACT) & (
            (size / _FLOAT32_EXACT <= _HARMLESS_ROUNDING * spread) | (spread == 0)
        )
        narrow = values.astype(np.float32)
    return narrow if (is_kept | (narrow == values).all(0)).all() else values


def require_unrounded(episodes: Episodes) -> None:
    """Refuses a recording that float32 has rounded visibly, since a callable may need the lost digits."""
    for name, values in episodes.obs.items():
        if episodes.is_rounded and values.dtype == np.float32:
            size, spread = _size_and_range(values)
            if (
                is_lost := (size > _FLOAT32_EXACT) & (size / _FLOAT32_EXACT > _HARMFUL_ROUNDING * spread)
            ).any():
                raise InputError(
                    f"{episodes.source} holds {name} as float32, which has lost the last digits of values "
                    f"near {size[is_lost].max():,.0f}. Subtract an offset in the environment, or log a table."
                )


def _size_and_range(values: Array) -> tuple[Array, Array]:
    low, high = np.asarray(values.min(0), float), np.asarray(values.max(0), float)
    return np.asarray(np.maximum(high, -low)), high - low
