"""A message as ZeroMQ frames: a msgpack header, each large array uncopied, and the small ones joined.

With shared memory the arrays are there, and the header is the only frame.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np

from distrl.core.errors import ProtocolError
from distrl.core.specs import Array, Arrays
from distrl.transport.compression import Codec
from distrl.transport.shared_memory import ActorMemory, LearnerMemory

PROTOCOL_VERSION = 11
MAX_HEADER_BYTES = 4 << 20
MAX_ACTOR_HEADER_BYTES = 256 << 10  # unpacked, a header can take 80 times its size
MAX_ARRAY_BYTES = 1 << 30
MAX_ARRAYS = 1024
MAX_FRAMES = 1 + MAX_ARRAYS
_MAX_RANK = 16
# Below this, a frame costs more than a copy.
_OWN_FRAME_BYTES = 4096
_ALIGNMENT = 8
# A run's fragments differ only in their number of episodes.
_REMEMBERED_LAYOUTS, _REMEMBERED_LAYOUT_BYTES = 128, 2048
_DTYPES = {code: np.dtype(code) for code in ("|b1", "|u1", "|i1", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8")}

T = TypeVar("T")


class VersionError(ProtocolError):
    """The peer speaks another version of the protocol."""


@dataclass(slots=True)
class Message:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    shared_bytes: int = field(default=0, compare=False)  # that it arrived with, beside its frames

    def get(self, name: str, expected: type[T]) -> T:
        value = self.fields.get(name)
        if not isinstance(value, expected):
            raise ProtocolError(f"a {self.kind!r} message lacks the {expected.__name__} {name!r}")
        return value


class _FrameLayout(NamedTuple):
    # Name, type, shape, size in bytes, and the start in the joint frame; None for an array with its own.
    arrays: list[tuple[str, np.dtype[Any], tuple[int, ...], int, int | None]]
    frames: int
    joint_bytes: int | None
    total_bytes: int


def encode(message: Message, codec: Codec | None = None) -> list[Any]:
    """The frames share the large arrays' memory: leave those unchanged from here on."""
    header = _header(message)
    if not message.arrays:
        return [msgpack.packb(header)]
    small, frames = [], []
    for array in message.arrays.values():
        if array.nbytes < _OWN_FRAME_BYTES:
            small += [array.tobytes(), bytes(-array.nbytes % _ALIGNMENT)]
        else:
            frame: Any = array.ravel().view(np.uint8)
            frames.append(min(frame, codec.compress(frame), key=len) if codec else frame)
    return [msgpack.packb(header), *frames, *([b"".join(small)] if small else ())]


def encode_shared(message: Message, memory: ActorMemory) -> tuple[list[Any], int] | None:
    """Leaves the arrays in `memory`, if it has room. Returns the frames, and the arrays' bytes."""
    if (placed := memory.hand_over(list(message.arrays.values()))) is None:
        return None
    header = _header(message)
    header["slot"], header["starts"] = placed
    return [msgpack.packb(header)], _layout(header["arrays"]).total_bytes


def decode(
    frames: Sequence[Any],
    codec: Codec | None = None,
    max_bytes: float = math.inf,
    memory: LearnerMemory | None = None,
) -> Message:
    """Large arrays are views of their frames. Compressed ones expand only if all fit in `max_bytes`."""
    if not frames or len(frames[0]) > MAX_HEADER_BYTES:
        raise ProtocolError("a message's header is missing or too large")
    header = _unpack(frames[0])
    if type(header) is dict and type(version := header.get("protocol")) is int:
        if version != PROTOCOL_VERSION:
            raise VersionError(
                f"it speaks protocol {version} and this side {PROTOCOL_VERSION}; install the same version "
                "of distrl on both"
            )
        kind, fields, declared = header.get("kind"), header.get("fields"), header.get("arrays")
        if type(kind) is str and type(fields) is dict and type(declared) is bytes:
            if (layout := _layout(declared)).total_bytes > max_bytes:
                raise ProtocolError(
                    f"a message declares {layout.total_bytes:,} bytes; the limit is {max_bytes:,}"
                )
            if memory and "slot" in header:
                arrays = _read_slot(layout, memory.borrow(header["slot"]), header.get("starts"))
                return Message(kind[:40], fields, arrays, layout.total_bytes)
            return Message(kind[:40], fields, _read_frames(layout, frames, codec))
    raise ProtocolError("a message's header is not one of distrl's")


def _header(message: Message) -> dict[str, Any]:
    declarations = [(name, _code(array.dtype), array.shape) for name, array in message.arrays.items()]
    declared = msgpack.packb(declarations) if declarations else b""
    return {"protocol": PROTOCOL_VERSION, "kind": message.kind, "fields": message.fields, "arrays": declared}


@functools.cache
def _code(dtype: np.dtype[Any]) -> str:
    return dtype.str  # which NumPy formats anew each time


def _read_slot(layout: _FrameLayout, block: Array, starts: Any) -> Arrays:
    if type(starts) is not list or len(starts) != len(layout.arrays):
        raise ProtocolError("a message's arrays lie outside its shared memory")
    arrays, end = {}, len(block)
    for (name, dtype, shape, size, _), start in zip(layout.arrays, starts, strict=True):
        if type(start) is not int or not 0 <= start <= end - size or start % dtype.itemsize:
            raise ProtocolError("a message's arrays lie outside its shared memory")
        arrays[name] = np.ndarray(shape, dtype, block, start)
    return arrays


def _read_frames(layout: _FrameLayout, frames: Sequence[Any], codec: Codec | None) -> Arrays:
    if len(frames) != layout.frames:
        raise ProtocolError(f"a message declares {layout.frames} frames and has {len(frames)}")
    joint = None
    if layout.joint_bytes is not None:
        if len(frames[-1]) != layout.joint_bytes:
            raise ProtocolError("a message's small arrays do not have their declared size")
        joint = bytearray(frames[-1])  # ZeroMQ leaves a small frame at any address
    arrays: Arrays = {}
    index = 0
    for name, dtype, shape, size, start in layout.arrays:
        if start is not None:
            arrays[name] = np.ndarray(shape, dtype, joint, start)
            continue
        frame = frames[index := index + 1]
        if codec and len(frame) < size:  # which is how a compressed frame is known
            frame = codec.expand(frame, size)
        elif len(frame) != size:
            raise ProtocolError(
                f"the array {name[:40]!r} is declared {dtype.str}{list(shape)} but has {len(frame)} bytes"
            )
        arrays[name] = np.ndarray(shape, dtype, frame)
    return arrays


def _read_layout(declared: bytes) -> _FrameLayout:
    declarations = _unpack(declared) if declared else []
    if type(declarations) is not list or len(declarations) > MAX_ARRAYS:
        raise ProtocolError(f"a message's arrays are not a list of up to {MAX_ARRAYS:,}")
    arrays, frames, joint_bytes, total_bytes = [], 1, None, 0
    for name, dtype, shape, size in map(_read_declaration, declarations):
        total_bytes += size
        if size < _OWN_FRAME_BYTES:
            start = joint_bytes or 0
            joint_bytes = start + size + -size % _ALIGNMENT
        else:
            start, frames = None, frames + 1
        arrays.append((name, dtype, shape, size, start))
    return _FrameLayout(arrays, frames + (joint_bytes is not None), joint_bytes, total_bytes)


_known_layout = functools.lru_cache(_REMEMBERED_LAYOUTS)(_read_layout)


def _layout(declared: bytes) -> _FrameLayout:
    return _known_layout(declared) if len(declared) <= _REMEMBERED_LAYOUT_BYTES else _read_layout(declared)


def _unpack(packed: Any) -> Any:
    try:
        return msgpack.unpackb(packed)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError("a message's header is not msgpack") from None


def _read_declaration(declaration: Any) -> tuple[str, np.dtype[Any], tuple[int, ...], int]:
    """An array's name, type, shape and size in bytes."""
    if type(declaration) is list and len(declaration) == 3:
        name, code, shape = declaration
        if type(name) is type(code) is str and code in _DTYPES and type(shape) is list and is_shape(shape):
            return name, _DTYPES[code], tuple(shape), math.prod(shape) * _DTYPES[code].itemsize
    raise ProtocolError("an array's name, type or shape is not valid")


def is_shape(sizes: list[Any]) -> bool:
    elements = 1
    for size in sizes[:_MAX_RANK]:
        if type(size) is not int or size < 0:
            return False
        elements *= size or 1
    return len(sizes) <= _MAX_RANK and elements <= MAX_ARRAY_BYTES
