"""Preallocated rows, one for each observation, linked into episodes."""

from collections.abc import Mapping

import numpy as np
import torch

from distrl.core.fragment import Fragment
from distrl.core.specs import Array, Arrays, ArraySpec

# A row's kind.
LOST = 0  # overwritten, or missing from the disk
STEP = 1  # its action, reward and `next` are filled in
OPEN = 2  # the step from it has not arrived
TRUNCATED, TERMINATED = 3, 4  # an episode's true last observation

# A row's `previous`, where that is not a row.
FIRST, UNKNOWN = -1, -2

LINKS = {"kind": ArraySpec((), "uint8"), "previous": ArraySpec((), "int64"), "next": ArraySpec((), "int64")}


def row_bytes(*sides: Mapping[str, ArraySpec]) -> int:
    return sum(spec.nbytes for side in sides for spec in side.values())


class ReplayBuffer:
    """Rows are numbered without end, and the row `n` lies at the place `n % capacity`.

    Observations lie on `device`. The small columns, which decide what is read, stay on the host.
    """

    def __init__(
        self,
        capacity: int,
        observations: Mapping[str, ArraySpec],
        steps: Mapping[str, ArraySpec],
        device: torch.device,
    ) -> None:
        self.capacity = capacity
        self.first = 0  # rows before it did not come back from the disk
        self.holes = np.zeros(0, np.int64)  # nor did these
        self.head = 0  # the next row's number
        self.steps = 0  # added so far
        self.row_bytes = row_bytes(observations, steps, LINKS)
        self.observations = {
            name: torch.empty(capacity, *shape, dtype=getattr(torch, dtype), device=device)
            for name, (shape, dtype) in observations.items()
        }
        self.columns = {
            name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in {**steps, **LINKS}.items()
        }
        self._step_names = list(steps)
        self._open_rows: dict[int, Array] = {}  # by source, [env]: where its next fragment goes on, or FIRST

    @property
    def tail(self) -> int:
        """The oldest row's number."""
        return max(self.first, self.head - self.capacity)

    @property
    def size(self) -> int:
        return self.head - self.tail - len(self.holes) + int(self.holes.searchsorted(self.tail))

    def places(self, rows: Array) -> Array:
        """`rows % capacity`. NumPy divides by one number several times faster than it takes a remainder."""
        places: Array = rows - rows // self.capacity * self.capacity
        return places

    def get(self, name: str, rows: Array) -> Array:
        return self.columns[name].take(self.places(rows), 0)

    def kinds(self, rows: Array) -> Array:
        return np.where(rows >= self.tail, self.get("kind", rows), LOST)

    def write(self, rows: Array, arrays: Arrays) -> None:
        places = self.places(rows)
        for name, values in arrays.items():
            if (tensor := self.observations.get(name)) is None:
                self.columns[name][places] = values
            else:
                tensor[torch.tensor(places, device=tensor.device)] = torch.tensor(values).to(tensor.device)

    def add(self, fragment: Fragment) -> Array:
        """Returns the rows that changed. A source's fragments must come in order, and none may be missing."""
        valid, done = fragment["valid"], fragment.done
        (length, envs), goes_on, ends = valid.shape, valid & ~done, int(done.sum())
        left_open = self._open_rows.get(fragment.source, np.full(envs, FIRST))
        survives = left_open >= max(0, self.head + (length + 1) * envs + ends - self.capacity)
        is_new = np.vstack([np.zeros(envs, bool), goes_on])  # [time + 1, env]
        is_new[:-1] |= valid
        is_new[0] &= ~survives
        new = self.head + np.arange(is_new.sum())
        last = self.head + len(new) + np.arange(ends)
        self.head += len(new) + ends
        self.steps += fragment.steps

        rows = np.full(is_new.shape, FIRST)
        rows[0, survives], rows[is_new] = left_open[survives], new
        before = np.vstack([np.where(left_open < 0, FIRST, UNKNOWN), np.where(goes_on, rows[:-1], FIRST)])
        after = rows[1:].copy()
        after[done] = last
        self._open_rows[fragment.source] = rows[-1]

        shown = {name: fragment[name][is_new] for name in self.observations}
        self.write(new, shown | {"kind": np.array(OPEN), "previous": before[is_new]})
        finals = {name: fragment[f"final_{name}"] for name in self.observations}
        kind = np.where(fragment["terminated"][done], TERMINATED, TRUNCATED)
        self.write(last, finals | {"kind": kind, "previous": rows[:-1][done]})
        steps = {name: _step_column(fragment, name)[valid] for name in self._step_names}
        self.write(rows[:-1][valid], steps | {"kind": np.array(STEP), "next": after[valid]})
        return np.concatenate([left_open[survives], new, last])


def _step_column(fragment: Fragment, name: str) -> Array:
    return fragment.as_acted(name.removeprefix("raw/")) if name.startswith("raw/") else fragment[name]
