"""Memory through which an actor on the learner's host sends its arrays, with only a header on the socket.

It has no name in any file system, so nothing is left of it however its processes end. The learner copies a
message out of it before any check, so the actor cannot change what was checked.
"""

import mmap
import os

import numpy as np

from distrl.core.errors import ProtocolError
from distrl.core.memory import memory_file
from distrl.core.specs import Array

_SLOTS = 2  # the second gets its pages only if a message is sent before the last one is read
_FLAG_BYTES = mmap.PAGESIZE  # before the slots; a byte for each says whether it holds an unread message
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2  # from Linux's headers; some builds of Python lack them


class SharedMemory:
    def __init__(self, descriptor: int) -> None:
        memory = mmap.mmap(descriptor, 0)
        self._is_unread = memoryview(memory)[:_SLOTS]
        self._slots = list(np.frombuffer(memory, np.uint8, offset=_FLAG_BYTES).reshape(_SLOTS, -1))

    def claim(self, size: int) -> tuple[int, Array] | None:
        """For the actor: the number and the bytes of a slot to fill, if one is free and large enough."""
        for number, slot in enumerate(self._slots):
            if not self._is_unread[number] and size <= len(slot):
                self._is_unread[number] = True
                return number, slot
        return None

    def take(self, number: object, size: int) -> Array:
        """For the learner: a copy of a slot's first bytes. The slot is then free."""
        if not (type(number) is int and 0 <= number < _SLOTS and size <= len(self._slots[number])):
            raise ProtocolError("a message's arrays lie outside its shared memory")
        copy: Array = self._slots[number][:size].copy()
        self._is_unread[number] = False
        return copy


class OwnedMemory(SharedMemory):
    """The learner's side. Processes of the same user can open `path`."""

    def __init__(self, slot_bytes: int) -> None:
        import fcntl  # Windows has none

        self._descriptor = memory_file()
        os.ftruncate(self._descriptor, _FLAG_BYTES + _SLOTS * -(-slot_bytes // mmap.PAGESIZE) * mmap.PAGESIZE)
        # Reading from memory that an actor had cut short would kill the learner.
        fcntl.fcntl(self._descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self.path = f"{os.path.realpath('/proc/self')}/fd/{self._descriptor}"
        super().__init__(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def open_memory(path: str) -> SharedMemory | None:
    """None where the system hides a process's files from its children. The socket then carries everything."""
    try:
        with open(path, "r+b") as file:
            return SharedMemory(file.fileno())
    except OSError:
        return None
