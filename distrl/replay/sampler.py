"""Draws n-step transitions from a ring, evenly or by priority (Schaul et al. 2016)."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distrl.core.interfaces import Sight
from distrl.core.rewards import Signal
from distrl.core.specs import Array, signal_column
from distrl.replay.buffer import STEP, TERMINATED, ReplayBuffer
from distrl.replay.priorities import SumTree
from distrl.replay.reading import Reader, Tensors

_LEAST_ERROR = 1e-6  # so that every step can be drawn again
_ATTEMPTS = 8


class Transitions(NamedTuple):
    """A signal's return is `reward + discount * value(next_inputs)`."""

    inputs: Tensors  # [row, ...]
    action: Tensor  # [row, action]
    reward: Tensor  # [row, signal]
    discount: Tensor  # [row, signal]
    next_inputs: Tensors  # [row, ...]


class Sampler:
    """A step's priority is its error to the power of `exponent`, so 0 draws evenly."""

    def __init__(
        self,
        ring: ReplayBuffer,
        sight: Sight,
        signals: Mapping[str, Signal],
        steps: int,
        exponent: float,
        upload: Callable[[Array], Tensor],
    ) -> None:
        self._ring, self._steps, self._exponent, self._upload = ring, steps, exponent, upload
        self._read, self._read_next = (Reader(ring, sight, upload, acting) for acting in (False, True))
        self._reward_columns = list(map(signal_column, signals))
        self._gammas = np.array([signal.gamma for signal in signals.values()], np.float32)
        self._is_episodic = np.array([signal.episodic for signal in signals.values()], bool)
        self._tree = SumTree(ring.capacity) if exponent else None
        self.highest_priority = 1.0

    @property
    def is_prioritized(self) -> bool:
        return self._tree is not None

    def admit(self, rows: Array) -> None:
        """New steps get the highest priority so far, so that each is soon drawn."""
        self.set_priorities(rows, np.array(self.highest_priority))

    def note_errors(self, rows: Array, errors: Array) -> None:
        priorities = (np.nan_to_num(errors) + _LEAST_ERROR) ** self._exponent
        self.highest_priority = max(self.highest_priority, float(priorities.max()))
        self.set_priorities(rows, priorities)

    def priorities(self, rows: Array) -> Array:
        return self._tree.get(self._ring.places(rows)) if self._tree else np.ones(rows.shape)

    def set_priorities(self, rows: Array, priorities: Array) -> None:
        if self._tree:
            self._tree.set(self._ring.places(rows), priorities * (self._ring.kinds(rows) == STEP))

    def draw(self, rng: np.random.Generator, count: int) -> Array | None:
        """Rows to pass to `transitions`, or None while hardly any step has all that its views need."""
        found = np.zeros(0, np.int64)
        for attempt in range(_ATTEMPTS):
            rows = self._candidates(rng, count if attempt == 0 else (count - len(found)) << attempt)
            rows = rows[self._ring.kinds(rows) == STEP]
            rows = rows[self._read.can_read(rows) & self._read_next.can_read(self._path(rows)[-1])]
            found = np.concatenate([found, rows])
            if len(found) >= count:
                return found[:count]
        return np.resize(found, count) if len(found) else None

    def transitions(self, rows: Array) -> Transitions:
        path = self._path(rows)
        action, reward, discount = map(self._upload, (self._ring.get("action", rows), *self._returns(path)))
        return Transitions(self._read(rows), action, reward, discount, self._read_next(path[-1]))

    def _candidates(self, rng: np.random.Generator, count: int) -> Array:
        ring = self._ring
        if self._tree is None:
            return rng.integers(ring.tail, max(ring.head, ring.tail + 1), count)
        rows: Array = ring.tail + (self._tree.draw(rng, count) - ring.tail) % ring.capacity
        return rows.compress(self.priorities(rows) > 0)

    def _path(self, rows: Array) -> list[Array]:
        """The steps `rows`, and where each further step leads. A path stays at its episode's newest row."""
        ring = self._ring
        path = [rows, ring.get("next", rows)]
        for _ in range(self._steps - 1):
            path.append(np.where(ring.kinds(path[-1]) == STEP, ring.get("next", path[-1]), path[-1]))
        return path

    def _returns(self, path: list[Array]) -> tuple[Array, Array]:
        """The rewards along a path, and the discounts at its end, each [row, signal]."""
        ring, shape = self._ring, (len(path[0]), len(self._gammas))
        reward, discount = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        for here, there in itertools.pairwise(path):
            moves = (here != there)[:, None]
            reward += discount * np.stack([ring.get(name, here) for name in self._reward_columns], 1) * moves
            discount *= np.where(moves, self._gammas, 1)
        discount[(ring.kinds(path[-1]) == TERMINATED)[:, None] & self._is_episodic] = 0
        return reward, discount
