"""A message as ZeroMQ frames: a msgpack header, then each array's bytes, uncopied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgpack
import numpy as np

from distrl.core.errors import ProtocolError
from distrl.core.specs import Array, Arrays

PROTOCOL_VERSION = 5
MAX_HEADER_BYTES = 4 << 20
MAX_ARRAY_BYTES = 1 << 30
MAX_ARRAYS = 1024
_MAX_RANK = 16
_DTYPES = {code: np.dtype(code) for code in ("|b1", "|u1", "|i1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8")}

T = TypeVar("T")


class VersionError(ProtocolError):
    """The peer speaks another version of the protocol."""


@dataclass(frozen=True)
class Message:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)

    def get(self, name: str, expected: type[T]) -> T:
        value = self.fields.get(name)
        if not isinstance(value, expected):
            raise ProtocolError(f"a {self.kind!r} message lacks the {expected.__name__} {name!r}")
        return value


def encode(message: Message) -> list[Any]:
    """The frames share the arrays' memory: leave the arrays unchanged from here on."""
    header = {
        "protocol": PROTOCOL_VERSION,
        "kind": message.kind,
        "fields": message.fields,
        "arrays": [(name, array.dtype.str, array.shape) for name, array in message.arrays.items()],
    }
    return [msgpack.packb(header), *(array.ravel().view(np.uint8) for array in message.arrays.values())]


def decode(frames: Sequence[Any]) -> Message:
    """The arrays are views of the frames, so a declared size never causes an allocation."""
    if not frames or len(frames[0]) > MAX_HEADER_BYTES:
        raise ProtocolError("a message's header is missing or too large")
    try:
        header = msgpack.unpackb(frames[0])
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("a message's header is not msgpack") from None
    match header:
        case {"protocol": int(version)} if version != PROTOCOL_VERSION:
            raise VersionError(
                f"it speaks protocol {version} and this side {PROTOCOL_VERSION}; install the same version "
                "of distrl on both"
            )
        case {"protocol": int(), "kind": str(kind), "fields": dict(fields), "arrays": list(declared)}:
            if len(declared) != len(frames) - 1 or len(declared) > MAX_ARRAYS:
                raise ProtocolError(f"a message declares {len(declared)} arrays and has {len(frames) - 1}")
            return Message(kind[:40], fields, dict(map(_view, declared, frames[1:])))
    raise ProtocolError("a message's header is not one of distrl's")


def _view(declaration: Any, frame: Any) -> tuple[str, Array]:
    match declaration:
        case [str(name), str(code), list(shape)] if code in _DTYPES and _is_shape(shape):
            if math.prod(shape) * _DTYPES[code].itemsize != len(frame):
                raise ProtocolError(
                    f"the array {name[:40]!r} is declared {code}{shape} but has {len(frame)} bytes"
                )
            return name, np.frombuffer(frame, _DTYPES[code]).reshape(shape)
    raise ProtocolError("an array's name, type or shape is not valid")


def _is_shape(sizes: list[Any]) -> bool:
    if len(sizes) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in sizes):
        return False
    return math.prod(filter(None, sizes)) <= MAX_ARRAY_BYTES
