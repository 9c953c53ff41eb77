"""Tensors whose memory is not yet allocated, and element-wise formulas of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

FLOAT, INT64, BOOL = torch.float32, torch.int64, torch.bool


class Unsupported(Exception):
    """The kernels cannot do this, so torch will."""


@dataclass(eq=False)
class Buffer:
    size: int  # in bytes
    storage: torch.UntypedStorage | None = None


class Term:
    """Arithmetic on terms builds a `Formula`, and computes nothing."""

    dtype: torch.dtype

    def __add__(self, other: "Operand") -> "Formula":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Formula":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Formula":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Formula":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Formula":
        return in_floats("divide", self, other)

    def __rtruediv__(self, other: float) -> "Formula":
        return in_floats("divide", other, self)

    def __neg__(self) -> "Formula":
        return self * -1

    def __lt__(self, other: "Operand") -> "Formula":
        return compare("less", self, other)

    def __gt__(self, other: "Operand") -> "Formula":
        return compare("less", other, self)

    def __le__(self, other: "Operand") -> "Formula":
        return compare("at_most", self, other)

    def __ge__(self, other: "Operand") -> "Formula":
        return compare("at_most", other, self)


Operand: TypeAlias = Term | float


@dataclass(frozen=True, eq=False)
class Formula(Term):
    step: str  # of loop.cpp
    operands: tuple[Operand, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class TensorView(Term):
    buffer: Buffer
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def new(shape: Sequence[int], dtype: torch.dtype = FLOAT) -> "TensorView":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return TensorView(Buffer(math.prod(shape) * dtype.itemsize), 0, tuple(shape), strides, dtype)

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorView":
        storage = tensor.untyped_storage()
        buffer, offset = Buffer(storage.nbytes(), storage), int(tensor.storage_offset())
        return TensorView(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return all(
            length == 1 or stride == math.prod(self.shape[axis + 1 :])
            for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )

    def address(self) -> int:
        assert self.buffer.storage is not None
        return self.buffer.storage.data_ptr() + self.offset * self.dtype.itemsize

    def tensor(self) -> torch.Tensor:
        assert self.buffer.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(
            self.buffer.storage, self.offset, self.shape, self.strides
        )

    def may_overlap(self, other: "TensorView") -> bool:
        (start, stop), (other_start, other_stop) = self._bytes(), other._bytes()
        return self.buffer is other.buffer and start < other_stop and other_start < stop

    def memory_order(self) -> list[int]:
        """The axes that are longer than 1, from the largest stride to the smallest."""
        axes = [axis for axis, length in enumerate(self.shape) if length != 1]
        return sorted(axes, key=lambda axis: -self.strides[axis])

    def along(self, axes: Sequence[int]) -> "TensorView":
        """With just these axes, in this order."""
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def expanded(self, shape: Sequence[int]) -> "TensorView":
        own = (stride * (length != 1) for length, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def spliced(self, start: int, stop: int, shape: Sequence[int] = ()) -> "TensorView":
        """The axes from `start` to `stop` are replaced by new ones, along which the values repeat."""
        return replace(
            self,
            shape=(*self.shape[:start], *shape, *self.shape[stop:]),
            strides=(*self.strides[:start], *[0] * len(shape), *self.strides[stop:]),
        )

    def narrowed(self, axis: int, start: int, length: int) -> "TensorView":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, offset=self.offset + start * self.strides[axis], shape=shape)

    def selected(self, axis: int, index: int) -> "TensorView":
        return self.narrowed(axis, index, 1).spliced(axis, axis + 1)

    def _bytes(self) -> tuple[int, int]:
        span = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (self.offset + span + 1) * self.dtype.itemsize


ViewList = list[TensorView]


def coalesced(views: Sequence[TensorView], axes: int) -> tuple[list[int], list[list[int]]]:
    """The views' common shape and the strides of each, with axes joined where they can be, and padded."""
    shape: list[int] = []
    strides: list[list[int]] = []  # [axis, view]
    for axis, length in enumerate(views[0].shape):
        inner = [view.strides[axis] for view in views]
        if length == 1:
            continue
        if shape and strides[-1] == [stride * length for stride in inner]:
            length *= shape.pop()
            strides.pop()
        shape.append(length)
        strides.append(inner)
    if (missing := axes - len(shape)) < 0:
        raise Unsupported
    return [1] * missing + shape, [[0] * missing + [one[n] for one in strides] for n in range(len(views))]


def dtype_of(x: Operand) -> torch.dtype:
    if isinstance(x, Term):
        return x.dtype
    return BOOL if isinstance(x, bool) else INT64 if isinstance(x, int) else FLOAT


def cast(x: Operand, dtype: torch.dtype) -> Operand:
    """In a loop, booleans and bytes are floats."""
    own = dtype_of(x)
    if own not in (FLOAT, INT64, BOOL, torch.uint8) or dtype not in (FLOAT, INT64, BOOL):
        raise Unsupported
    if not isinstance(x, Term):
        return int(x) if dtype == INT64 else float(bool(x) if dtype == BOOL else x)
    if dtype == BOOL and own != BOOL:
        return compare("unequal", x, 0)
    if (own == INT64) != (dtype == INT64):
        return Formula("to_integer" if dtype == INT64 else "to_float", (x,), dtype)
    return x


def in_floats(step: str, *operands: Operand) -> Formula:
    return Formula(step, tuple(cast(x, FLOAT) for x in operands), FLOAT)


def in_integers(step: str, *operands: Operand) -> Formula:
    return Formula(f"{step}_integers", tuple(cast(x, INT64) for x in operands), INT64)


def are_integers(*operands: Operand) -> bool:
    """Whether torch would compute with them in integers."""
    dtypes = {dtype_of(x) for x in operands}
    if torch.uint8 in dtypes and FLOAT not in dtypes:
        raise Unsupported  # they would wrap around at 256
    return INT64 in dtypes and FLOAT not in dtypes


def apply(step: str, *operands: Operand) -> Formula:
    return (in_integers if are_integers(*operands) else in_floats)(step, *operands)


def compare(step: str, a: Operand, b: Operand) -> Formula:
    return replace(apply(step, a, b), dtype=BOOL)


def where(condition: Operand, a: Operand, b: Operand) -> Formula:
    return (in_integers if are_integers(a, b) else in_floats)("where", condition, a, b)
