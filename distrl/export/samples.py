"""Inputs that an environment might give, drawn without the environment."""

from typing import Any

import numpy as np

from distrl.core.spaces import Spaces
from distrl.core.specs import Array, Arrays
from distrl.export.interface import Port, Ports


def sampled(observed: Ports, spaces: Spaces, rows: int, seed: int = 0, signed: bool = False) -> Arrays:
    """A checkpoint has no bounds but those of images, so other numbers are at most 1 in size."""
    rng = np.random.default_rng(seed)
    drawn = {port: _draw(port, spaces, rows, signed, rng) for port in observed.values()}
    return {name: drawn[port].astype(port.dtype) for name, port in observed.items()}


def resized(drawn: Arrays, observed: Ports, scale: Any, centre: Any = 0.0) -> Arrays:
    """The floats among `observed`, which may be a few of the `drawn`, at another scale."""
    floats = [name for name, port in observed.items() if port.dtype == "float32"]
    return drawn | {name: (centre + scale * drawn[name]).astype(np.float32) for name in floats}


def rounded_otherwise(values: Array, rng: np.random.Generator, share: float = 3e-7) -> Array:
    """Floats that are off by up to that `share`, which by default is their last bits."""
    if values.dtype.kind != "f":
        return values
    return np.asarray(values * (1 + rng.uniform(-share, share, values.shape)), values.dtype)


def _draw(port: Port, spaces: Spaces, rows: int, signed: bool, rng: np.random.Generator) -> Array:
    shape, peak = (rows, *port.shape), 1.0
    if port.role == "action_mask":
        odds = [rng.random((rows, size)) for size in spaces.layout.branches]
        return np.hstack([(one > 0.5) | (one == one.max(1, keepdims=True)) for one in odds])  # one is legal
    if port.role == "observation":
        part = next(part for part in spaces.observation if part.path == port.path)
        if part.choices:
            chosen: Array = rng.integers(part.choices, size=(rows, len(part.choices))) + part.starts
            return chosen.reshape(shape)
        if part.is_bytes:
            return rng.integers(int(part.peak or 255) + 1, size=shape)
        peak = part.peak or peak
    return rng.uniform(-peak if signed else 0, peak, shape)
