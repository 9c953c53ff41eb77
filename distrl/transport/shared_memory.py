"""Memory through which an actor on the learner's host sends its arrays, with only a header on the socket.

It has no name in any file system, so nothing is left of it however its processes end. It is cut into slots.
An actor writes its observations straight into one, and the learner reads them in place. The slot is
free again once neither side has an array in it.
"""

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core.errors import ProtocolError
from distrl.core.machine import memory_file
from distrl.core.specs import Array

SLOTS = 6  # a slot gets its pages only when all before it are in use
ALIGNMENT = 64
_FLAG_BYTES = mmap.PAGESIZE  # before the slots; a byte for each says whether the learner has it
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2  # from Linux's headers; some builds of Python lack them


class _Slots:
    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0))
        size = (len(memory) - _FLAG_BYTES) // SLOTS
        self._is_sent = memory[:SLOTS]
        self._slots = [memory[_FLAG_BYTES + number * size :][:size] for number in range(SLOTS)]

    def _block(self, number: int) -> Array:
        """A new array over a slot's bytes. It is the `base` of its views, so it lasts as long as any."""
        return np.frombuffer(self._slots[number], np.uint8)


class LearnerMemory(_Slots):
    """Processes of the same user can open `path`."""

    def __init__(self, slot_bytes: int) -> None:
        import fcntl  # Windows has none

        self._descriptor = memory_file()
        os.ftruncate(self._descriptor, _FLAG_BYTES + SLOTS * -(-slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE)
        # Reading from memory that an actor had cut short would kill the learner.
        fcntl.fcntl(self._descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self.path = f"{os.path.realpath('/proc/self')}/fd/{self._descriptor}"
        super().__init__(self._descriptor)

    def borrow(self, number: object) -> Array:
        """A slot's bytes. It goes back to the actor when the last view of it is gone."""
        if not (type(number) is int and 0 <= number < SLOTS):
            raise ProtocolError("a message's arrays lie outside its shared memory")
        block = self._block(number)
        weakref.finalize(block, self._give_back, number, os.getpid()).atexit = False
        return block

    def close(self) -> None:
        os.close(self._descriptor)

    def _give_back(self, number: int, borrower: int) -> None:
        if os.getpid() == borrower:  # a fork that drops its copy of an array leaves ours in use
            self._is_sent[number] = False


class ActorMemory(_Slots):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._claimed = weakref.WeakValueDictionary[int, Array]()  # by slot, while an array is in it
        self._open: tuple[int, Array] | None = None  # the slot that `empty` fills
        self._filled = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array that the next message will carry without a copy, if there is room for it here."""
        if self._open is None:
            self._open, self._filled = self._claim(), 0
        end = self._filled + math.prod(shape) * dtype.itemsize
        if self._open is None or end > len(self._open[1]):
            return np.empty(shape, dtype)
        array = np.ndarray(shape, dtype, self._open[1], self._filled)
        self._filled = end + -end % ALIGNMENT
        return array

    def hand_over(self, arrays: Sequence[Array]) -> tuple[int, list[int]] | None:
        """Gives the learner a slot with these arrays. Returns its number and their starts, if they fit.

        From then on the learner may change them.
        """
        if self._open and any(array.base is self._open[1] for array in arrays):
            (number, block), end, self._open = self._open, self._filled, None
        elif claimed := self._claim():
            (number, block), end = claimed, 0
        else:
            return None
        starts = []
        for array in arrays:
            if array.base is block and array.flags.c_contiguous:
                starts.append(array.ctypes.data - block.ctypes.data)
            elif end + array.nbytes <= len(block):
                np.ndarray(array.shape, array.dtype, block, end)[...] = array
                starts.append(end)
                end += array.nbytes + -array.nbytes % ALIGNMENT
            else:
                return None
        self._is_sent[number] = True
        return number, starts

    def _claim(self) -> tuple[int, Array] | None:
        for number in range(SLOTS):
            if not (self._is_sent[number] or number in self._claimed):
                block = self._claimed[number] = self._block(number)
                return number, block
        return None


def open_memory(path: str) -> ActorMemory | None:
    """None where the system hides a process's files from its children. The socket then carries everything."""
    try:
        with open(path, "r+b") as file:
            return ActorMemory(file.fileno())
    except (OSError, ValueError):
        return None
