"""Connectors for images. An image of bytes is still one afterwards."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from distrl.connectors.connector import Connector
from distrl.connectors.vectors import chosen_columns
from distrl.core.arrays import constant
from distrl.core.errors import InputError
from distrl.core.interfaces import Tensors
from distrl.core.settings import Count
from distrl.core.specs import Array, Arrays, Columns

if TYPE_CHECKING:
    from torch import Tensor

# ITU-R BT.601 in 16 bits. Sums of bytes are then exact in float32, so every processor gives the same grey.
_LUMA = np.rint(np.array([0.299, 0.587, 0.114], np.float32) * 2**16) / np.float32(2**16)

Side = Annotated[Count, Field(le=4096)]


class ChannelOrder(Connector):
    """Finds the images, and puts them in the order [height, width, channel].

    An image is a Box of three axes, or of two if it holds bytes. `given` says where its channels are;
    "auto" takes the first axis if that is the shortest. Any other Box of several axes becomes an "array".
    """

    def __init__(self, given: Literal["auto", "first", "last"] = "auto") -> None:
        self._given = given

    def setup(self, columns: Columns) -> Columns:
        self._grey, self._channels_first = [], []
        for name, column in columns.items():
            shape = column.shape
            if column.kind != "vector" or len(shape) < 2 or (column.peak is None and column.dtype != "uint8"):
                continue
            if len(shape) == 2 and column.dtype == "uint8":
                self._grey.append(name)
                shape = (*shape, 1)
            elif len(shape) == 3 and self._are_channels_first(shape):
                self._channels_first.append(name)
                shape = (*shape[1:], shape[0])
            columns[name] = replace(column, shape=shape, kind="image" if len(shape) == 3 else "array")
        return columns

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        moved = {name: obs[name].transpose(0, 2, 3, 1) for name in self._channels_first}
        return obs | moved | {name: obs[name][..., None] for name in self._grey}

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        moved = {name: obs[name].permute(0, 2, 3, 1) for name in self._channels_first}
        return obs | moved | {name: obs[name][..., None] for name in self._grey}

    def _are_channels_first(self, shape: tuple[int, ...]) -> bool:
        if self._given == "auto":
            return shape[0] < shape[2] and shape[0] <= shape[1]
        return self._given == "first"


class _ImageConnector(Connector):
    """Changes the images that `keys` name, or else all of them."""

    _name: str  # in a config

    def __init__(self, keys: list[str] | None = None) -> None:
        self._keys = keys

    def setup(self, columns: Columns) -> Columns:
        images = {name: column for name, column in columns.items() if column.kind == "image"}
        if not images:
            listing = ", ".join(f"{name} {column}" for name, column in columns.items())
            raise InputError(
                f"The connector '{self._name}' finds no image among {listing}. An image is a Box "
                "of three axes, or of two if it holds uint8."
            )
        names = list(images) if self._keys is None else chosen_columns(self._name, self._keys, images)
        shapes = {name: self._shape(name, images[name].shape) for name in names}
        self._changed = [name for name in names if shapes[name] != images[name].shape]
        return columns | {name: replace(images[name], shape=shape) for name, shape in shapes.items()}

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        changed = {}
        for name in self._changed:
            pixels = self._change(name, obs[name].astype(np.float32))
            changed[name] = pixels if obs[name].dtype.kind == "f" else np.rint(pixels).astype(obs[name].dtype)
        return obs | changed

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        changed = {}
        for name in self._changed:
            pixels = self._export_change(name, obs[name].float())
            changed[name] = pixels if obs[name].is_floating_point() else pixels.round().to(obs[name].dtype)
        return obs | changed

    def _shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        raise NotImplementedError

    def _change(self, name: str, pixels: Array) -> Array:
        raise NotImplementedError

    def _export_change(self, name: str, pixels: "Tensor") -> "Tensor":
        raise NotImplementedError


class Grayscale(_ImageConnector):
    """Converts RGB images to one channel."""

    _name = "grayscale"

    def _shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[2] not in (1, 3):
            raise InputError(
                f"The connector 'grayscale' takes RGB, but '{name}' has {shape[2]} channels. Name the "
                "colour images in its `keys`, or leave it out."
            )
        return (*shape[:2], 1)

    def _change(self, name: str, pixels: Array) -> Array:
        grey: Array = pixels.reshape(-1, 3) @ _LUMA
        return grey.reshape(*pixels.shape[:3], 1)

    def _export_change(self, name: str, pixels: "Tensor") -> "Tensor":
        return pixels @ constant(_LUMA[:, None], pixels)


class Resize(_ImageConnector):
    """Resizes images to `size`, or to [height, width]. Each new pixel is the mean of the area it covers."""

    _name = "resize"

    def __init__(self, size: Side | tuple[Side, Side], keys: list[str] | None = None) -> None:
        super().__init__(keys)
        self._size = (size, size) if isinstance(size, int) else tuple(size)
        self._sides: dict[str, tuple[int, ...]] = {}

    def _shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        self._sides[name] = shape[:2]
        return (*self._size, shape[2])

    def _change(self, name: str, pixels: Array) -> Array:
        down, across = map(_area_weights, self._sides[name], self._size)
        count, height, width, channels = pixels.shape
        shorter = (down @ pixels.reshape(count, height, -1)).reshape(-1, width, channels)
        narrower: Array = shorter.transpose(0, 2, 1).reshape(-1, width) @ across.T
        return narrower.reshape(count, len(down), channels, len(across)).transpose(0, 1, 3, 2)

    def _export_change(self, name: str, pixels: "Tensor") -> "Tensor":
        down, across = map(_area_weights, self._sides[name], self._size)
        resized = constant(down, pixels) @ pixels.permute(0, 3, 1, 2) @ constant(across.T, pixels)
        return resized.permute(0, 2, 3, 1)


@functools.cache
def _area_weights(old: int, new: int) -> Array:
    """[new, old]: the share of each new pixel's extent that each old pixel covers."""
    new_edges, old_edges = np.arange(new + 1)[:, None] * old, np.arange(old + 1) * new
    overlap = np.minimum(new_edges[1:], old_edges[1:]) - np.maximum(new_edges[:-1], old_edges[:-1])
    weights: Array = (overlap.clip(0) / old).astype(np.float32)
    return weights
