"""A replay as blocks of rows, so that a checkpoint writes only what has changed."""

import itertools
from collections.abc import Iterable

import numpy as np

from distrl.core.specs import Array, Arrays
from distrl.replay.buffer import FIRST, LOST, OPEN, STEP, UNKNOWN, ReplayBuffer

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
        buffer, streams, blocks = self._buffer, 0, iter(blocks)
        outside = []  # rows that the checkpoint does not name
        for block in blocks:
            rows = block["row"]
            kept = (rows >= buffer.tail) & (rows < buffer.head)
            outside.append({name: array[~kept] for name, array in block.items()})
            if len(rows) and rows.max() < self.numbers().start * self._rows:
                break  # the rest are older still
            arrays = {name: block[name][kept] for name in buffer.tensors}
            is_too_new = (arrays["kind"] == STEP) & (arrays["next"] >= buffer.head)
            arrays["kind"][is_too_new] = OPEN
            buffer.write(rows[kept], arrays)
            self.note(rows[kept][is_too_new])
            self.note(rows[rows >= buffer.head][:1])
            lacks_start = (arrays["previous"] < buffer.tail) & (arrays["previous"] != FIRST)
            streams += int(np.count_nonzero(lacks_start | (arrays["kind"] == OPEN)))
        buffer.note_restored(streams + self._fill_holes(itertools.chain(outside, blocks)))
        rows = np.arange(buffer.tail, buffer.head)
        kinds = self._read("kind", rows)
        if (is_lost := kinds == LOST).any():  # if too little is left, the run warms up again
            buffer.steps = int((kinds == STEP).sum())
            buffer.first, buffer.holes = int(rows[~is_lost].min(initial=buffer.head)), rows[is_lost]

    def _fill_holes(self, blocks: Iterable[Arrays]) -> int:
        """Rows that did not fit on the disk are replaced by others from it. Returns the links it cut."""
        buffer, old, new = self._buffer, [], []
        rows = np.arange(buffer.tail, buffer.head)
        holes = rows[self._read("kind", rows) == LOST]
        for block in blocks:
            if count := min(len(holes), len(block["row"])):
                holes, taken = holes[:-count], holes[-count:]
                buffer.write(taken, {name: block[name][-count:] for name in buffer.tensors})
                old.append(block["row"][-count:])
                new.append(taken)
        return self._relink(np.concatenate(old), np.concatenate(new)) if old else 0

    def _relink(self, old: Array, new: Array) -> int:
        """The rows `old` are now `new`. No link may join one of them to a row that has stayed."""
        buffer, order = self._buffer, old.argsort()
        rows = np.arange(buffer.tail, buffer.head)
        is_moved, links, is_cut = np.isin(rows, new), {}, {}
        for name, direction in (("next", 1), ("previous", -1)):
            stored = self._read(name, rows)
            found = order[old.searchsorted(stored, sorter=order).clip(max=len(old) - 1)]
            links[name] = np.where(is_moved & (stored >= 0), new[found], stored)
            is_whole = (old[found] == stored) & (np.sign(new[found] - rows) == direction)
            is_cut[name] = np.where(is_moved, ~is_whole, np.isin(stored, new))
        kinds = self._read("kind", rows)
        lacks_next = is_cut["next"] & (kinds == STEP)
        lacks_previous = is_cut["previous"] & (kinds != LOST) & (links["previous"] != FIRST)
        kinds[lacks_next], links["previous"][lacks_previous] = OPEN, UNKNOWN
        buffer.write(rows, links | {"kind": kinds})
        self.note(rows[is_moved | lacks_next | lacks_previous])
        return int(lacks_previous.sum() + (kinds == OPEN).sum())

    def _read(self, name: str, rows: Array) -> Array:
        return self._buffer.read(name, self._buffer.upload(rows)).cpu().numpy()
