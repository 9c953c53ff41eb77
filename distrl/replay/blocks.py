"""A replay as blocks of rows, so that a checkpoint writes only what has changed."""

from collections.abc import Iterable

import numpy as np

from distrl.core.specs import Array, Arrays
from distrl.replay.buffer import FIRST, LOST, OPEN, STEP, ReplayBuffer

BLOCK_BYTES = 16 << 20


class Blocks:
    """A `ReplayStore`. A block is written before the checkpoint, so it may hold rows newer than the head."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer
        self._rows = max(1, BLOCK_BYTES // buffer.row_bytes)
        self.unsaved: set[int] = set()

    def note(self, changed: Array) -> None:
        self.unsaved.update(np.unique(changed // self._rows).tolist())

    def numbers(self) -> range:
        return range(self._buffer.tail // self._rows, -(-self._buffer.head // self._rows))

    def block(self, number: int) -> Arrays:
        """A copy, with one read-back for each column."""
        buffer = self._buffer
        rows = np.arange(max(number * self._rows, buffer.tail), min((number + 1) * self._rows, buffer.head))
        rows = rows[self._read("kind", rows) != LOST]
        return {name: self._read(name, rows) for name in buffer.tensors} | {"row": rows}

    def restore(self, blocks: Iterable[Arrays]) -> None:
        buffer, streams = self._buffer, 0
        for block in blocks:
            rows = block["row"]
            kept = (rows >= buffer.tail) & (rows < buffer.head)
            arrays = {name: block[name][kept] for name in buffer.tensors}
            is_too_new = (arrays["kind"] == STEP) & (arrays["next"] >= buffer.head)
            arrays["kind"][is_too_new] = OPEN
            buffer.write(rows[kept], arrays)
            self.note(rows[kept][is_too_new])
            self.note(rows[rows >= buffer.head][:1])
            lacks_start = (arrays["previous"] < buffer.tail) & (arrays["previous"] != FIRST)
            streams += int(np.count_nonzero(lacks_start | (arrays["kind"] == OPEN)))
        buffer.note_restored(streams)
        rows = np.arange(buffer.tail, buffer.head)
        kinds = self._read("kind", rows)
        if (is_lost := kinds == LOST).any():  # if too little is left, the run warms up again
            buffer.steps = int((kinds == STEP).sum())
            buffer.first, buffer.holes = int(rows[~is_lost].min(initial=buffer.head)), rows[is_lost]

    def _read(self, name: str, rows: Array) -> Array:
        return self._buffer.read(name, self._buffer.upload(rows)).cpu().numpy()
