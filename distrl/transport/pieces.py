"""With keys, a large frame travels in pieces.

ZeroMQ has one limit on the size of a frame, and it holds in the handshake too. With pieces that limit can be
small, however large a run's arrays are. A full piece is continued by the next, which may be empty.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

PIECE_BYTES = 1 << 20


def split(frames: Sequence[Any]) -> list[Any]:
    return [
        frame if len(frame) < PIECE_BYTES else memoryview(frame)[start : start + PIECE_BYTES]
        for frame in frames
        for start in range(0, len(frame) + 1, PIECE_BYTES)
    ]


def join(pieces: Sequence[memoryview]) -> list[memoryview]:
    frames, first = [], 0
    for end, piece in enumerate(pieces, 1):
        if len(piece) != PIECE_BYTES or end == len(pieces):
            parts, first = [one for one in pieces[first:end] if one] or [piece], end
            # NumPy copies without the GIL.
            frames.append(parts[0] if len(parts) == 1 else np.concatenate(parts).data)
    return frames
