"""Samples n-step transitions from a replay buffer, uniformly or by priority (Schaul et al. 2016).

All of it is tensor code on the buffer's device, with shapes that do not depend on the data.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import Uploader
from distrl.core.interfaces import Tensors
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.ranks import WHOLE, Shard
from distrl.core.rewards import RewardScale, RewardSignal
from distrl.core.specs import Array, ArraySpec, signal_column
from distrl.replay.buffer import STEP, TERMINATED, ReplayBuffer, lazy_zeros
from distrl.replay.inputs import ReplayInputs, on_device

_MIN_ERROR = 1e-6  # so that every step can be drawn again
_EXTRA_CANDIDATES = 96  # beyond the batch size; if a quarter are usable, one batch in 10^12 finds none
_OVERSAMPLING = (1, 8, 64)  # multiples of the candidates, tried in turn while usable steps may be rare
_ROWS_PER_UNUSABLE = 8
_REWARD_SIZE = 3.0  # the largest rewards are scaled to this size for the critics
# Each level costs a GPU several kernel launches, and each further child costs a CPU arithmetic.
_BITS = 4
_CHILDREN = 1 << _BITS
_MAX_ROOTS = 4096
# SplitMix64 (Steele et al. 2014). torch has only signed integers, whose products wrap in the same way.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Transitions(NamedTuple):
    """A signal's return is `reward + discount * value(next_inputs)`."""

    inputs: Tensors  # [row, ...]
    action: Tensor  # [row, action]
    reward: Tensor  # [row, signal]
    discount: Tensor  # [row, signal]
    next_inputs: Tensors  # [row, ...]


class ReplaySampler:
    """A step's priority is its error to the power of `exponent`, so 0 samples uniformly.

    Rows, errors and priorities are on the buffer's device, and transitions on that of `upload`. Each learner
    rank draws its `shard` of a minibatch from its own buffer.
    """

    _RECENCY_FOR_ALL_STEPS = 1.0  # from here on, old steps are rare enough for n-step returns

    def __init__(
        self,
        buffer: ReplayBuffer,
        builder: InputBuilderProtocol,
        signals: Mapping[str, RewardSignal],
        n_step: int,
        exponent: float,
        seed: int,
        upload: Uploader,
        shard: Shard = WHOLE,
    ) -> None:
        self._shard = shard
        self._buffer, self._n_step, self._exponent, self._upload = buffer, n_step, exponent, upload
        self._inputs = ReplayInputs(buffer, builder, upload, acting_only=False)
        self._next_inputs = ReplayInputs(buffer, builder, upload, acting_only=True)
        self._reward_columns, device = list(map(signal_column, signals)), buffer.device
        self.scales = {name: RewardScale(_REWARD_SIZE) for name in self._reward_columns}
        self._gammas = torch.tensor([one.gamma for one in signals.values()], dtype=torch.float32).to(device)
        self._is_episodic = torch.tensor([bool(one.episodic) for one in signals.values()]).to(device)
        self._random = CounterRandom((seed, 0, shard.ranks.rank), device)
        self._tree = SumTree(buffer.capacity, device) if exponent else None
        self.highest_priority = torch.ones((), dtype=torch.float64, device=device)
        self.skips_old_steps = n_step > 1  # demonstrations never grow old
        self._recency = 0.0
        self._cleared = 0  # rows before it have lost their priority

    @property
    def is_prioritized(self) -> bool:
        return self._tree is not None

    @property
    def _oldest(self) -> int:
        """The oldest row to sample. N-step returns follow the policy that acted, so they must be recent."""
        return max(self._buffer.tail, self._buffer.head // 2 if self.skips_old_steps else 0)

    def prefer_recent(self, recency: float) -> None:
        """Without priorities, a row's chance becomes its place in the buffer to the power of `recency`."""
        if not self._tree:
            self._recency = recency
            self.skips_old_steps &= recency < self._RECENCY_FOR_ALL_STEPS

    def add_rows(self, rows: Array) -> None:
        """New steps get the highest priority so far, so that each is soon drawn."""
        if self._tree:
            too_old = np.arange(max(self._cleared, self._buffer.tail), self._oldest)
            self._cleared = self._oldest
            self.set_priorities(self._buffer.upload(np.union1d(too_old, rows)), self.highest_priority)

    def update_priorities(self, rows: Tensor, errors: Tensor) -> None:
        priorities = (errors.nan_to_num().double() + _MIN_ERROR) ** self._exponent
        self.highest_priority = self.highest_priority.maximum(priorities.amax())
        self.set_priorities(rows.flatten(), priorities.flatten())

    def priorities(self, rows: Tensor) -> Tensor:
        assert self._tree
        return self._tree.get(rows % self._buffer.capacity)

    def set_priorities(self, rows: Tensor, priorities: Tensor) -> None:
        if self._tree:
            can_be_drawn = (self._buffer.read_kinds(rows) == STEP) & (rows >= self._oldest)
            self._tree.set(rows % self._buffer.capacity, priorities * can_be_drawn)

    def importance(self, rows: Tensor, exponent: float) -> Tensor:
        """For rows [batch, row], weights that undo their priorities' bias. Each batch's largest is 1.

        All ranks must call this together.
        """
        assert self._tree
        chances = self._chances(rows)
        lowest = chances.amin(1, keepdim=True)
        if not self._shard.is_whole:  # a rank draws a fixed number of rows, whatever its priorities add up to
            factor = self._shard.fraction / self._tree.total
            chances, lowest = chances * factor, self._of_each_rank(lowest * factor).amin(0)
        return ((lowest / chances) ** exponent).float()

    def share_highest_priority(self) -> None:
        """All ranks must call this together."""
        if self._tree and not self._shard.is_whole:
            self.highest_priority = self._of_each_rank(self.highest_priority[None]).amax()

    def draw(self, updates: range, size: int) -> Tensor | None:
        """Samples rows [update, size], or None while hardly any step has the history that its views need.

        Each batch takes its first usable candidates, and repeats them if there are too few.
        """
        # Only steps have a priority, but in a uniform draw up to half of the rows are episodes' ends.
        candidates = _EXTRA_CANDIDATES + size + (0 if self._tree else size // 2)
        is_sure = self._usable_steps_are_common()
        for factor in _OVERSAMPLING:
            rows, is_usable = self._candidates(self._random.uniform(updates, candidates * factor))
            count = is_usable.cumsum(1)
            found = count[:, -1:]
            if is_sure or (fewest := int(found.min())) >= size or (fewest and factor == _OVERSAMPLING[-1]):
                # The n-th usable row goes to the column n, and all others to the column 0.
                packed = rows.new_zeros(len(rows), 1 + rows.shape[1]).scatter_(1, count * is_usable, rows)
                return packed[:, 1:].gather(1, torch.arange(size, device=rows.device) % found.clamp(min=1))
        return None

    def transitions(self, rows: Tensor) -> Transitions:
        """Flattens `rows`. The n-step return stops early at its episode's newest row."""
        buffer, rows = self._buffer, rows.flatten()
        first = buffer.read_all(["action", "next", *self._reward_columns], rows)
        path = self._path(first["next"])
        reward, discount = self._rewards(first), self._gammas
        for here, there in itertools.pairwise(path):
            moves = (here != there)[:, None]
            reward = reward + discount * self._rewards(buffer.read_all(self._reward_columns, here)) * moves
            discount = torch.where(moves, discount * self._gammas, discount)
        has_ended = (buffer.read("kind", path[-1]) == TERMINATED)[:, None] & self._is_episodic
        steps = {"action": first["action"], "reward": reward, "discount": discount * ~has_ended}
        action, reward, discount = on_device(steps, self._upload).values()
        return Transitions(self._inputs(rows), action, reward, discount, self._next_inputs(path[-1]))

    def _chances(self, rows: Tensor) -> Tensor:
        """In proportion to how likely each of the rows [batch, row] was to be drawn."""
        return self.priorities(rows)

    def _of_each_rank(self, own: Tensor) -> Tensor:
        """[...] -> [rank, ...]. Ranks add up tensors on the device that trains."""
        ranks, sent = self._shard.ranks, on_device({"own": own}, self._upload)["own"]
        by_rank = sent.new_zeros(ranks.size, *own.shape)
        by_rank[ranks.rank] = sent
        return ranks.sum(by_rank).to(own.device)

    def _usable_steps_are_common(self) -> bool:
        """Whether the host can tell that a draw will succeed, without waiting for the device to count.

        Views rule out only steps near the ends of incomplete episodes. But the newest steps have the highest
        priority, so if they lack a future they may be nearly all that is drawn.
        """
        buffer, inputs = self._buffer, self._inputs
        if buffer.size < buffer.head - buffer.tail or (self._tree and inputs.ahead):
            return False
        max_unusable = buffer.streams * (inputs.behind + inputs.ahead + 1)
        return 0 < _ROWS_PER_UNUSABLE * max_unusable <= buffer.head - self._oldest

    def _candidates(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each number, and whether it is usable."""
        buffer, tail = self._buffer, self._buffer.tail
        if self._tree:
            rows = (self._tree.draw(uniform.flatten()) - tail) % buffer.capacity + tail
        else:
            places = uniform.flatten()
            if self._recency:  # the root of a number below 1 can round to 1
                places = places.pow_(1 / (1 + self._recency)).clamp_(max=1 - 2.0**-40)
            rows = places.mul_(buffer.head - self._oldest).long().add_(self._oldest)
        return rows.view_as(uniform), self._is_usable(rows).view_as(uniform)

    def _is_usable(self, rows: Tensor) -> Tensor:
        """For rows from the oldest on, whether each is a step that has all that its views need."""
        buffer, tail = self._buffer, self._buffer.tail
        is_usable = self.priorities(rows) > 0 if self._tree else buffer.read("kind", rows) == STEP
        # A step's successor is newer, so only a missing block can have taken it.
        if self._inputs.behind or self._inputs.ahead or buffer.size < buffer.head - tail:
            last = self._path(buffer.read("next", rows))[-1]
            is_usable &= self._inputs.can_read(rows) & self._next_inputs.can_read(last)
        return is_usable

    def _path(self, following: Tensor) -> list[Tensor]:
        """The rows after 1 to n steps, from `following` on."""
        return self._onward(following, self._n_step - 1)

    def _onward(self, rows: Tensor, count: int) -> list[Tensor]:
        """The rows themselves, and those after 1 to `count` steps. An episode's newest row is repeated."""
        path = [rows]
        for _ in range(count):
            links = self._buffer.read_all(["kind", "next"], path[-1])
            path.append(torch.where(links["kind"] == STEP, links["next"], path[-1]))
        return path

    def _rewards(self, columns: Tensors) -> Tensor:
        """[row, signal], each in its unit. The replay keeps them raw, since units and limits move."""
        return torch.stack([scale.scaled(columns[name]) for name, scale in self.scales.items()], 1)


class SumTree:
    """Draws slots in proportion to their priorities.

    It is a row of roots, below which each node has 16 children. Sums are recomputed, so they never drift.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        roots, depth = slots, 0
        while roots > _MAX_ROOTS:
            roots, depth = -(-roots // _CHILDREN), depth + 1
        self._levels = [  # from the roots down to the leaves
            lazy_zeros(roots * _CHILDREN**level, ArraySpec((), "float64"), device)
            for level in range(depth + 1)
        ]

    @property
    def total(self) -> Tensor:
        return self._levels[0].sum()

    def get(self, slots: Tensor) -> Tensor:
        return self._levels[-1].take(slots)

    def set(self, slots: Tensor, priorities: Tensor) -> None:
        """A slot that is given twice takes the higher priority, whatever order the threads run in."""
        self._levels[-1].scatter_reduce_(0, slots, priorities, "amax", include_self=False)
        for below, above in itertools.pairwise(reversed(self._levels)):
            slots = slots >> _BITS
            above.scatter_(0, slots, below.view(-1, _CHILDREN).index_select(0, slots).sum(1))

    def draw(self, uniform: Tensor) -> Tensor:
        """A slot for each number in `uniform` [count]. Rarely, rounding gives one whose priority is zero."""
        roots, *levels = self._levels
        ends = roots.cumsum(0)
        mass = uniform * ends[-1]
        nodes = torch.searchsorted(ends, mass, right=True).clamp(max=len(roots) - 1)
        mass = (mass - (ends - roots).take(nodes))[:, None]
        for level in levels:
            children = level.view(-1, _CHILDREN).index_select(0, nodes)
            ends = children.cumsum(1)
            child = torch.searchsorted(ends, mass, right=True).clamp(max=_CHILDREN - 1)
            mass = mass - ends.gather(1, child) + children.gather(1, child)
            nodes = nodes * _CHILDREN + child[:, 0]
        return nodes


class CounterRandom:
    """Random numbers that depend only on a seed and on an update's number.

    torch's generators give other numbers on each kind of device and for each size of request. These are the
    same on every device, after resuming, and however many batches are drawn at once.
    """

    def __init__(self, seed: tuple[int, ...], device: torch.device) -> None:
        self._start, self._device = int(np.random.default_rng(seed).integers(2**62)), device

    def uniform(self, updates: range, count: int) -> Tensor:
        """float64 [update, count], from 0 up to 1."""
        return self._bits(updates, count, 53).double().mul_(2.0**-53)

    def normal(self, updates: range, count: int) -> Tensor:
        """float32 [update, count], by the Box-Muller transform of two numbers of 24 bits."""
        bits = self._bits(updates, count, 48)
        radius = (bits >> 24).add_(1).float().mul_(2.0**-24).log_().mul_(-2).sqrt_()
        return radius.mul_(bits.bitwise_and_(2**24 - 1).float().mul_(math.tau * 2.0**-24).cos_())

    def _bits(self, updates: range, count: int, bits: int) -> Tensor:
        """The highest bits, which the generator's last step would leave nearly as they are."""
        mixed = torch.arange(updates.start * count, updates.stop * count, device=self._device)
        mixed.mul_(_INCREMENT).add_(self._start)
        for shift, factor in _ROUNDS:
            mixed.bitwise_xor_(_shift_right(mixed, shift)).mul_(factor)
        return _shift_right(mixed, 64 - bits).view(len(updates), count)


def _shift_right(values: Tensor, bits: int) -> Tensor:
    """A logical shift, as if the values were unsigned."""
    return (values >> bits).bitwise_and_((1 << 64 - bits) - 1)
