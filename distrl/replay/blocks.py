"""A ring as blocks of rows, so that a checkpoint writes only what has changed."""

from collections.abc import Iterable

import numpy as np
import torch

from distrl.core.specs import Array, Arrays
from distrl.replay.buffer import LOST, OPEN, STEP, ReplayBuffer

BLOCK_BYTES = 16 << 20


class Blocks:
    """An `ReplayStore`. A block is written before the checkpoint, so it may hold rows newer than the head."""

    def __init__(self, ring: ReplayBuffer) -> None:
        self._ring = ring
        self._rows = max(1, BLOCK_BYTES // ring.row_bytes)
        self.unsaved: set[int] = set()

    def note(self, changed: Array) -> None:
        self.unsaved.update(np.unique(changed // self._rows).tolist())

    def numbers(self) -> range:
        return range(self._ring.tail // self._rows, -(-self._ring.head // self._rows))

    def block(self, number: int) -> Arrays:
        ring = self._ring
        rows = np.arange(max(number * self._rows, ring.tail), min((number + 1) * self._rows, ring.head))
        rows = rows[ring.kinds(rows) != LOST]
        places = torch.from_numpy(ring.places(rows))
        arrays = {name: one[places.to(one.device)].cpu().numpy() for name, one in ring.observations.items()}
        return arrays | {name: ring.get(name, rows) for name in ring.columns} | {"row": rows}

    def restore(self, blocks: Iterable[Arrays]) -> None:
        ring = self._ring
        for block in blocks:
            rows = block["row"]
            kept = (rows >= ring.tail) & (rows < ring.head)
            arrays = {name: block[name][kept] for name in (*ring.observations, *ring.columns)}
            is_too_new = (arrays["kind"] == STEP) & (arrays["next"] >= ring.head)
            arrays["kind"][is_too_new] = OPEN
            ring.write(rows[kept], arrays)
            self.note(rows[kept][is_too_new])
            self.note(rows[rows >= ring.head][:1])
        rows = np.arange(ring.tail, ring.head)
        kinds = ring.kinds(rows)
        if (is_lost := kinds == LOST).any():  # if too little is left, the run warms up again
            ring.steps = int((kinds == STEP).sum())
            ring.first, ring.holes = int(rows[~is_lost].min(initial=ring.head)), rows[is_lost]
