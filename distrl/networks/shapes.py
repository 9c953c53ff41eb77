"""The geometry of the networks, which can be checked without importing torch."""

import itertools
import math
from typing import NamedTuple

from distrl.core.errors import InputError
from distrl.core.settings import first_changed
from distrl.core.specs import CRITIC, MASK, Column, Columns
from distrl.core.views import Inputs
from distrl.networks.settings import NetworkSettings

STATE = "state/"  # inputs whose names start so are an algorithm's own, and bypass the encoder
MEMORY, LAST_ACTION, CONTINUES = "state/memory", "state/action", "state/continues"

_BOARD_KEYS = ("blocks", "channels", "board_shape")
_MAX_HEAD_CHANNELS = 32
_LARGEST_CODE = 15  # in a grid of bytes; a larger value is taken for an amount, such as brightness

_IMAGE_ADVICE = {  # by an array's rank
    2: " To use it as an image, give it an axis for its channel.",
    4: " To stack frames, give single ones and set a view such as views.obs=-3:0.",
}


class Reduction(NamedTuple):
    """A convolution, or in `resnet` a stage's pool, with no padding."""

    channels: int
    kernel: int
    stride: int


REDUCTIONS = {
    "simple": (Reduction(16, 8, 4), Reduction(32, 4, 2)),
    "nature_cnn": (Reduction(32, 8, 4), Reduction(64, 4, 2), Reduction(64, 3, 1)),
    "resnet": (Reduction(16, 3, 2), Reduction(32, 3, 2), Reduction(32, 3, 2)),
    "grid": (Reduction(16, 3, 1),),
}


def encoded_columns(columns: Columns) -> Columns:
    return {name: column for name, column in columns.items() if name != MASK and not name.startswith(STATE)}


def critic_size(inputs: Inputs) -> int:
    """The number of values that only critics are given."""
    return inputs.acting[CRITIC].size if CRITIC in inputs.acting else 0


def with_board(columns: Columns, settings: NetworkSettings) -> Columns:
    """With the vector `obs` as the image that `network.board_shape` makes of it."""
    if not settings.board_shape or "obs" not in columns:
        return columns
    planes, *sides = settings.board_shape
    others = columns["obs"].size - math.prod(settings.board_shape)
    return columns | {"obs": Column((*sides, planes + others), kind="image")}


def head_channels(settings: NetworkSettings) -> int:
    """The channels of the last convolution of `board`. Few keep its dense layer small."""
    return min(settings.channels, _MAX_HEAD_CHANNELS)


def grid_codes(column: Column) -> int:
    """The number of values, from 1 up, that get a plane of their own in the encoder `grid`."""
    largest = round(1 / column.scale)
    return min(largest, _LARGEST_CODE) if column.dtype == "uint8" and largest > 1 else 0


def smallest_side(encoder: str) -> int:
    side = 1
    for reduction in reversed(REDUCTIONS.get(encoder, ())):
        side = (side - 1) * reduction.stride + reduction.kernel
    return side


def convolved_size(encoder: str, shape: tuple[int, ...]) -> int:
    """The number of features that the convolutions make of an image [height, width, channel]."""
    sides = shape[:2]
    for reduction in REDUCTIONS[encoder]:
        sides = tuple((side - reduction.kernel) // reduction.stride + 1 for side in sides)
    return math.prod(sides) * REDUCTIONS[encoder][-1].channels


def require_fit(settings: NetworkSettings, inputs: Inputs) -> None:
    """Refuse inputs that a built-in encoder cannot take."""
    if settings.encoder != "board" and (key := first_changed(settings, _BOARD_KEYS)):
        raise InputError(f"network.{key} is for network.encoder=board. Set that, or remove the key.")
    if settings.has_own_encoder:
        return
    if settings.encoder_args:
        raise InputError(
            "network.encoder_args are for your own encoder. Remove them, or name it as module:Class."
        )
    if one_sided := sorted(encoded_columns(inputs.acting).keys() ^ encoded_columns(inputs.training).keys()):
        name = one_sided[0]
        side, fix = ("acting", "Set its `use` to both")
        if name in inputs.training:
            side, fix = ("training", "To act on it, keep to shifts in the past: 0 for observations, else -1")
        raise InputError(
            f"The view '{name}' is for {side} alone, which only your own network.encoder can use. {fix}."
        )
    if settings.convolves:
        _require_board(settings, columns := encoded_columns(inputs.acting))
        _require_images(settings.encoder, with_board(columns, settings))


def _require_board(settings: NetworkSettings, columns: Columns) -> None:
    if not (shape := settings.board_shape):
        return
    vector = columns.get("obs")
    if not vector or len(vector.shape) != 1 or vector.size < math.prod(shape):
        raise InputError(
            f"network.board_shape is {list(shape)}, which takes a vector 'obs' of {math.prod(shape)} values "
            f"or more, but there is {_listing(columns)}. Correct it, or for an image remove it."
        )


def _require_images(encoder: str, columns: Columns) -> None:
    side = smallest_side(encoder)
    for name, column in columns.items():
        if column.kind == "array":
            raise InputError(
                f"'{name}' is {column}, but network.encoder={encoder} takes vectors (one axis) and images "
                f"(three, or two of uint8). To use it as a vector, add {{flatten: {{keys: [{name}]}}}} to "
                f"connectors.{image_advice(column)}"
            )
        if column.kind == "image" and min(column.shape[:2]) < side:
            raise InputError(
                f"The image '{name}' is {column.shape[0]}x{column.shape[1]}, but the encoder {encoder} "
                f"needs at least {side}x{side} pixels. Add {{resize: {{size: {side}}}}} to connectors, or "
                "set network.encoder=none to use it as a vector."
            )
    if not any(column.kind == "image" for column in columns.values()):
        fix = ", or say in network.board_shape how the vector holds a board" if encoder == "board" else ""
        raise InputError(
            f"network.encoder={encoder} is for images, but there is only {_listing(columns)}. Remove it{fix}."
        )


def image_advice(array: Column) -> str:
    """A sentence on how to make an image of this array, or nothing."""
    return _IMAGE_ADVICE.get(len(array.shape), "")


def _listing(columns: Columns) -> str:
    return ", ".join(f"'{name}' {column}" for name, column in columns.items())


def dense_weights(settings: NetworkSettings, inputs: Columns, outputs: int, is_critic: bool = False) -> int:
    """The number of weights in one tower, not counting the user's own encoder or fixed-size convolutions."""
    columns, weights = with_board(encoded_columns(inputs), settings).values(), 0
    size = 0 if settings.has_own_encoder else sum(column.size for column in columns)
    if settings.convolves:
        sizes = [_encoded_size(settings, column) for column in columns]
        weights, size = sum(sizes) * settings.encoder_width, len(sizes) * settings.encoder_width
    if settings.encoder == "board":
        weights += 2 * settings.blocks * 9 * settings.channels**2
    size += inputs[CRITIC].size if is_critic and CRITIC in inputs else 0
    weights += 4 * settings.memory * (size + outputs + settings.memory)
    layers = itertools.pairwise((size + settings.memory, *settings.widths(is_critic), outputs))
    return weights + sum(a * b for a, b in layers)


def _encoded_size(settings: NetworkSettings, column: Column) -> int:
    if column.kind != "image":
        return column.size
    if settings.encoder == "board":
        return math.prod(column.shape[:2]) * head_channels(settings)
    return convolved_size(settings.encoder, column.shape)
