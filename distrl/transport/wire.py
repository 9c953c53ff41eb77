"""A message as ZeroMQ frames: a msgpack header, then each array's bytes, uncopied."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgpack
import numpy as np

from distrl.core.errors import ProtocolError
from distrl.core.specs import Arrays
from distrl.transport.compression import Codec

PROTOCOL_VERSION = 6
MAX_HEADER_BYTES = 4 << 20
MAX_ARRAY_BYTES = 1 << 30
MAX_ARRAYS = 1024
_MAX_RANK = 16
_LEAST_COMPRESSED_BYTES = 4096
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


def encode(message: Message, codec: Codec | None = None) -> list[Any]:
    """The frames share the arrays' memory: leave the arrays unchanged from here on."""
    header = {
        "protocol": PROTOCOL_VERSION,
        "kind": message.kind,
        "fields": message.fields,
        "arrays": [(name, array.dtype.str, array.shape) for name, array in message.arrays.items()],
    }
    frames: list[Any] = [array.ravel().view(np.uint8) for array in message.arrays.values()]
    if codec:  # a frame that is shorter than its array is compressed
        frames = [
            min(frame, codec.compress(frame), key=len) if len(frame) >= _LEAST_COMPRESSED_BYTES else frame
            for frame in frames
        ]
    return [msgpack.packb(header), *frames]


def decode(frames: Sequence[Any], codec: Codec | None = None, most_bytes: float = math.inf) -> Message:
    """The arrays are views of the frames. Compressed ones expand only if all fit in `most_bytes`."""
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
            forms = list(map(_read_declaration, declared))
            if (total := sum(form[-1] for form in forms)) > most_bytes:
                raise ProtocolError(f"a message declares {total:,} bytes; the limit is {most_bytes:,}")
            arrays: Arrays = {}
            for (name, dtype, shape, size), frame in zip(forms, frames[1:], strict=True):
                if codec and len(frame) < size:
                    frame = codec.expand(frame, size)
                elif len(frame) != size:
                    raise ProtocolError(
                        f"the array {name[:40]!r} is declared {dtype.str}{shape} but has {len(frame)} bytes"
                    )
                arrays[name] = np.ndarray(shape, dtype, frame)
            return Message(kind[:40], fields, arrays)
    raise ProtocolError("a message's header is not one of distrl's")


def _read_declaration(declaration: Any) -> tuple[str, np.dtype[Any], list[int], int]:
    """An array's name, type, shape and size in bytes."""
    if type(declaration) is list and len(declaration) == 3:
        name, code, shape = declaration
        if type(name) is type(code) is str and code in _DTYPES and type(shape) is list and _is_shape(shape):
            return name, _DTYPES[code], shape, math.prod(shape) * _DTYPES[code].itemsize
    raise ProtocolError("an array's name, type or shape is not valid")


def _is_shape(sizes: list[Any]) -> bool:
    elements = 1
    for size in sizes[:_MAX_RANK]:
        if type(size) is not int or size < 0:
            return False
        elements *= size or 1
    return len(sizes) <= _MAX_RANK and elements <= MAX_ARRAY_BYTES
