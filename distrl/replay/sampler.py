"""Draws n-step transitions from a replay, evenly or by priority (Schaul et al. 2016).

All of it is tensor code on the replay's device, with shapes that do not depend on the data.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import Uploader
from distrl.core.interfaces import InputBuilderProtocol
from distrl.core.rewards import RewardScale, Signal
from distrl.core.specs import Array, signal_column
from distrl.replay.buffer import STEP, TERMINATED, ReplayBuffer
from distrl.replay.priorities import SumTree
from distrl.replay.randomness import CountedRandom
from distrl.replay.reading import ReplayInputs, Tensors, delivered

_LEAST_ERROR = 1e-6  # so that every step can be drawn again
_SPARE = 96  # candidates beyond a batch's size. If one row in four will do, none does once in 10^12 batches
_EFFORTS = (1, 8, 64)  # multiples of the candidates, tried in turn while usable steps may be rare
_ROWS_PER_UNUSABLE = 8
_REWARD_SIZE = 3.0  # of the largest rewards, as a critic gets them


class Transitions(NamedTuple):
    """A signal's return is `reward + discount * value(next_inputs)`."""

    inputs: Tensors  # [row, ...]
    action: Tensor  # [row, action]
    reward: Tensor  # [row, signal]
    discount: Tensor  # [row, signal]
    next_inputs: Tensors  # [row, ...]


class ReplaySampler:
    """A step's priority is its error to the power of `exponent`, so 0 draws evenly.

    Rows, errors and priorities are on the replay's device, and transitions on that of `upload`.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        sight: InputBuilderProtocol,
        signals: Mapping[str, Signal],
        steps: int,
        exponent: float,
        seed: int,
        upload: Uploader,
    ) -> None:
        self._buffer, self._steps, self._exponent, self._upload = buffer, steps, exponent, upload
        self._read, self._read_next = (
            ReplayInputs(buffer, sight, upload, acting) for acting in (False, True)
        )
        self._reward_columns, device = list(map(signal_column, signals)), buffer.device
        self.scales = {name: RewardScale(_REWARD_SIZE) for name in self._reward_columns}
        self._gammas = torch.tensor([one.gamma for one in signals.values()], dtype=torch.float32).to(device)
        self._is_episodic = torch.tensor([bool(one.episodic) for one in signals.values()]).to(device)
        self._random = CountedRandom((seed, 0), device)
        self._tree = SumTree(buffer.capacity, device) if exponent else None
        self.highest_priority = torch.ones((), dtype=torch.float64, device=device)
        self._cleared = 0  # rows before it have lost their priority

    @property
    def is_prioritized(self) -> bool:
        return self._tree is not None

    @property
    def _oldest(self) -> int:
        """The first row to draw. An n-step return is of the policy that acted, so that must be recent."""
        return max(self._buffer.tail, self._buffer.head // 2 if self._steps > 1 else 0)

    def admit(self, rows: Array) -> None:
        """New steps get the highest priority so far, so that each is soon drawn."""
        if self._tree:
            too_old, self._cleared = (
                np.arange(max(self._cleared, self._buffer.tail), self._oldest),
                self._oldest,
            )
            self.set_priorities(self._buffer.upload(np.union1d(too_old, rows)), self.highest_priority)

    def note_errors(self, rows: Tensor, errors: Tensor) -> None:
        priorities = (errors.nan_to_num().double() + _LEAST_ERROR) ** self._exponent
        self.highest_priority = self.highest_priority.maximum(priorities.amax())
        self.set_priorities(rows.flatten(), priorities.flatten())

    def priorities(self, rows: Tensor) -> Tensor:
        assert self._tree
        return self._tree.get(rows % self._buffer.capacity)

    def set_priorities(self, rows: Tensor, priorities: Tensor) -> None:
        if self._tree:
            is_drawn = (self._buffer.read_kinds(rows) == STEP) & (rows >= self._oldest)
            self._tree.set(rows % self._buffer.capacity, priorities * is_drawn)

    def importance(self, rows: Tensor, exponent: float) -> Tensor:
        """For rows [batch, row], weights that undo their priorities' bias. Each batch's largest is 1."""
        priorities = self.priorities(rows)
        return ((priorities.amin(1, keepdim=True) / priorities) ** exponent).float()

    def draw(self, updates: range, size: int) -> Tensor | None:
        """The rows [batch, size] for these updates, or None while hardly any step has all its views need.

        A batch takes the first of its candidates that are such steps, and repeats them if they are too few.
        """
        # A row that is no step has no priority. Drawn evenly, up to half of the rows are episodes' ends.
        candidates = _SPARE + size + (0 if self._tree else size // 2)
        is_sure = self._usable_steps_are_common()
        for effort in _EFFORTS:
            rows, is_usable = self._candidates(self._random.uniform(updates, candidates * effort))
            count = is_usable.cumsum(1)
            found = count[:, -1:]
            if is_sure or (least := int(found.min())) >= size or (least and effort == _EFFORTS[-1]):
                # The n-th usable row goes to the column n, and all others to the column 0.
                packed = rows.new_zeros(len(rows), 1 + rows.shape[1]).scatter_(1, count * is_usable, rows)
                return packed[:, 1:].gather(1, torch.arange(size, device=rows.device) % found.clamp(min=1))
        return None

    def transitions(self, rows: Tensor) -> Transitions:
        """The n-step return stops early at its episode's newest row."""
        buffer = self._buffer
        first = buffer.read_all(["action", "next", *self._reward_columns], rows)
        path = self._path(first["next"])
        reward, discount = self._rewards(first), self._gammas
        for here, there in itertools.pairwise(path):
            moves = (here != there)[:, None]
            reward = reward + discount * self._rewards(buffer.read_all(self._reward_columns, here)) * moves
            discount = torch.where(moves, discount * self._gammas, discount)
        has_ended = (buffer.read("kind", path[-1]) == TERMINATED)[:, None] & self._is_episodic
        steps = {"action": first["action"], "reward": reward, "discount": discount * ~has_ended}
        action, reward, discount = delivered(steps, self._upload).values()
        return Transitions(self._read(rows), action, reward, discount, self._read_next(path[-1]))

    def _usable_steps_are_common(self) -> bool:
        """What the host can tell by itself. If it cannot, a draw has to wait for the device's count.

        Views spoil only steps near the ends of episodes that are held in part. But the newest steps have
        the highest priority, so if they lack a future they may be nearly all that is drawn.
        """
        buffer, read = self._buffer, self._read
        if buffer.size < buffer.head - buffer.tail or (self._tree and read.forth):
            return False
        return (
            0
            < _ROWS_PER_UNUSABLE * buffer.streams * (read.back + read.forth + 1)
            <= buffer.head - self._oldest
        )

    def _candidates(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each number, and whether it is a step that has all that its views need."""
        buffer, tail = self._buffer, self._buffer.tail
        if self._tree:
            rows = (self._tree.draw(uniform.flatten()) - tail) % buffer.capacity + tail
            is_usable = self.priorities(rows) > 0
        else:
            rows = uniform.flatten().mul_(buffer.head - self._oldest).long().add_(self._oldest)
            is_usable = buffer.read("kind", rows) == STEP
        # A step's successor is newer, so only a missing block can have taken it.
        if self._read.back or self._read.forth or buffer.size < buffer.head - tail:
            last = self._path(buffer.read("next", rows))[-1]
            is_usable &= self._read.can_read(rows) & self._read_next.can_read(last)
        return rows.view_as(uniform), is_usable.view_as(uniform)

    def _path(self, following: Tensor) -> list[Tensor]:
        """The rows that first steps lead to, and where each further step leads."""
        path = [following]
        for _ in range(self._steps - 1):
            links = self._buffer.read_all(["kind", "next"], path[-1])
            path.append(torch.where(links["kind"] == STEP, links["next"], path[-1]))
        return path

    def _rewards(self, columns: Tensors) -> Tensor:
        """[row, signal], each in its unit. The replay keeps them raw, since units and limits move."""
        return torch.stack([scale.scaled(columns[name]) for name, scale in self.scales.items()], 1)
