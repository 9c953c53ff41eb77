"""Large arrays that reuse the memory of earlier ones, since fresh pages cost more than the copy into them."""

import math
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from distrl.core.specs import Array

_LEAST_BYTES = 16 << 20  # the C allocator keeps smaller blocks by itself


class BufferPool:
    """For a few sizes that come again and again. Memory is free once no array or tensor refers to it."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Array]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if (size := math.prod(shape) * dtype.itemsize) < _LEAST_BYTES:
            return np.empty(shape, dtype)
        free = self._free[size]
        memory = free.pop() if free else np.empty(size, np.uint8)
        lent = np.frombuffer(memory.data, dtype)  # through a memoryview, so that its views refer to it
        weakref.finalize(lent, free.append, memory)
        return lent.reshape(shape)
