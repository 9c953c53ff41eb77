"""Saves and restores a replay buffer in blocks of rows, so that a checkpoint writes only what changed."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from distrl.core.specs import Array, Arrays
from distrl.replay.buffer import FIRST, LOST, OPEN, STEP, UNKNOWN, ReplayBuffer

BLOCK_BYTES = 16 << 20


def block_numbers(tail: int, head: int, like: Arrays) -> range:
    """The blocks that hold these rows of a buffer whose blocks have arrays `like` these."""
    rows = _block_rows(sum(math.prod(one.shape[1:]) * one.itemsize for n, one in like.items() if n != "row"))
    return range(tail // rows, -(-head // rows))


def _block_rows(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // row_bytes)


class ReplayBlocks:
    """A `ReplayStore`. Blocks are written before their checkpoint, so they may hold rows beyond its head."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, self.capacity = buffer, buffer.capacity
        self._block_rows = _block_rows(buffer.row_bytes)
        self.unsaved: set[int] = set()

    def mark_changed(self, changed: Array) -> None:
        self.unsaved.update(np.unique(changed // self._block_rows).tolist())

    def numbers(self) -> range:
        return range(self._buffer.tail // self._block_rows, -(-self._buffer.head // self._block_rows))

    def block(self, number: int) -> Arrays:
        """A copy, with one read-back for each column."""
        buffer = self._buffer
        rows = np.arange(
            max(number * self._block_rows, buffer.tail), min((number + 1) * self._block_rows, buffer.head)
        )
        rows = rows[buffer.get("kind", rows) != LOST]
        return {name: buffer.get(name, rows) for name in buffer.tensors} | {"row": rows}

    def restore(self, blocks: Iterable[Arrays]) -> None:
        """Fills the buffer from `blocks`, newest first. Its counters must have been loaded already."""
        buffer, streams, blocks = self._buffer, 0, iter(blocks)
        outside = []  # rows outside the checkpoint's range
        for block in blocks:
            rows = block["row"]
            kept = (rows >= buffer.tail) & (rows < buffer.head)
            outside.append({name: array[~kept] for name, array in block.items()})
            if len(rows) and rows.max() < self.numbers().start * self._block_rows:
                break  # the rest are older still
            arrays = {name: block[name][kept] for name in buffer.tensors}
            is_too_new = (arrays["kind"] == STEP) & (arrays["next"] >= buffer.head)
            arrays["kind"][is_too_new] = OPEN
            buffer.write(rows[kept], arrays)
            self.mark_changed(rows[kept][is_too_new])
            self.mark_changed(rows[rows >= buffer.head][:1])
            lacks_start = (arrays["previous"] < buffer.tail) & (arrays["previous"] != FIRST)
            streams += int(np.count_nonzero(lacks_start | (arrays["kind"] == OPEN)))
        buffer.set_restored_streams(streams + self._fill_holes(itertools.chain(outside, blocks)))
        rows = np.arange(buffer.tail, buffer.head)
        kinds = buffer.get("kind", rows)
        if (is_lost := kinds == LOST).any():  # if too little is left, the run warms up again
            buffer.steps = int((kinds == STEP).sum())
            buffer.first, buffer.holes = int(rows[~is_lost].min(initial=buffer.head)), rows[is_lost]

    def _fill_holes(self, blocks: Iterable[Arrays]) -> int:
        """Replaces rows that a full disk lost with other stored rows. Returns how many links were cut."""
        buffer, old, new = self._buffer, [], []
        rows = np.arange(buffer.tail, buffer.head)
        holes = rows[buffer.get("kind", rows) == LOST]
        for block in blocks:
            if count := min(len(holes), len(block["row"])):
                holes, taken = holes[:-count], holes[-count:]
                buffer.write(taken, {name: block[name][-count:] for name in buffer.tensors})
                old.append(block["row"][-count:])
                new.append(taken)
        return self._relink(np.concatenate(old), np.concatenate(new)) if old else 0

    def _relink(self, old: Array, new: Array) -> int:
        """Updates the links after the rows `old` moved to `new`, and cuts those to rows that stayed."""
        buffer, order = self._buffer, old.argsort()
        rows = np.arange(buffer.tail, buffer.head)
        is_moved, links, is_cut = np.isin(rows, new), {}, {}
        for name, direction in (("next", 1), ("previous", -1)):
            stored = buffer.get(name, rows)
            found = order[old.searchsorted(stored, sorter=order).clip(max=len(old) - 1)]
            links[name] = np.where(is_moved & (stored >= 0), new[found], stored)
            is_whole = (old[found] == stored) & (np.sign(new[found] - rows) == direction)
            is_cut[name] = np.where(is_moved, ~is_whole, np.isin(stored, new))
        kinds = buffer.get("kind", rows)
        lacks_next = is_cut["next"] & (kinds == STEP)
        lacks_previous = is_cut["previous"] & (kinds != LOST) & (links["previous"] != FIRST)
        kinds[lacks_next], links["previous"][lacks_previous] = OPEN, UNKNOWN
        buffer.write(rows, links | {"kind": kinds})
        self.mark_changed(rows[is_moved | lacks_next | lacks_previous])
        return int(lacks_previous.sum() + (kinds == OPEN).sum())
