"""A file of checksummed frames, which only grows, so that a kill costs at most its last frame.

After `MAGIC`, each frame is: its size (uint64), the CRC-32 of its data, the CRC-32 of those 12 bytes, and
the data. All numbers are little-endian.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

MAGIC = b"\x89distrl episodes\n"
_HEAD = struct.Struct("<QI")
_HEAD_BYTES = _HEAD.size + 4


class Frame(NamedTuple):
    start: int  # of its data
    size: int
    crc: int

    @property
    def end(self) -> int:
        return self.start + self.size

    def read(self, file: BinaryIO) -> bytes:
        """Raises ValueError if it is damaged."""
        file.seek(self.start)
        data = file.read(self.size)
        if zlib.crc32(data) != self.crc:
            raise ValueError("its checksum is wrong")
        return data


def framed(data: bytes) -> bytes:
    head = _HEAD.pack(len(data), zlib.crc32(data))
    return head + zlib.crc32(head).to_bytes(4, "little") + data


def find_frames(file: BinaryIO) -> Iterator[Frame]:
    """The whole frames. Raises ValueError where the rest of the file is more than an unfinished frame."""
    offset, size = len(MAGIC), file.seek(0, os.SEEK_END)
    while offset + _HEAD_BYTES <= size:
        file.seek(offset)
        head, crc = file.read(_HEAD.size), file.read(4)
        if not any(head + crc) and _is_blank_from_here(file):  # as a power cut can leave it
            return
        if zlib.crc32(head) != int.from_bytes(crc, "little"):
            raise ValueError(f"it is damaged at byte {offset:,}")
        frame = Frame(offset + _HEAD_BYTES, *_HEAD.unpack(head))
        if frame.end > size:
            return
        yield frame
        offset = frame.end


def _is_blank_from_here(file: BinaryIO) -> bool:
    return not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b""))
