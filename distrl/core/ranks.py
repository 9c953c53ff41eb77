"""The collective operations of data-parallel learners. Each rank has its own share of the data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from distrl.core.errors import InputError, RunError
from distrl.core.specs import Arrays

if TYPE_CHECKING:
    from torch import Tensor


class RankLost(RunError):
    """Another rank has failed or gone."""


class Ranks:
    """The collectives for a single learner, where they do nothing. Several learners use a subclass.

    All ranks must make the same calls in the same order.
    """

    rank, size = 0, 1

    def gather_ints(self, *numbers: int) -> list[list[int]]:
        """All-gather a few integers. The result has one list for each rank, in order."""
        return [list(numbers)]

    def gather(self, arrays: Arrays) -> list[Arrays]:
        """All-gather named arrays, whose names and shapes may differ between ranks."""
        return [arrays]

    def exchange(self, sent: Mapping[int, Arrays]) -> dict[int, Arrays]:
        """Send named arrays to the ranks that are the keys. Returns what came, by sender and in order."""
        return dict(sent)

    def sum(self, tensor: "Tensor", weight: float = 1.0) -> "Tensor":
        """All-reduce `weight * tensor`. This has a gradient, and can be part of a compiled step."""
        return tensor

    def broadcast(self, tensors: Sequence["Tensor"]) -> None:
        """Broadcast rank 0's tensors to all ranks, in place."""

    def sharing_failures(self) -> AbstractContextManager[None]:
        """If this rank fails inside the context, the others raise `RankLost` with the reason."""
        return nullcontext()

    def from_rank_zero(self, make: Callable[[], Arrays]) -> Arrays:
        """Call `make` on rank 0 alone, and return its result on all ranks."""
        return self.gather({} if self.rank else make())[0]

    def totals(self, *numbers: int) -> list[int]:
        """All-reduce a few integers."""
        return [sum(column) for column in zip(*self.gather_ints(*numbers), strict=True)]

    def split(self, count: int) -> list[int]:
        """Each rank's part of `count`. The parts differ by one at most."""
        return [len(range(rank, count, self.size)) for rank in range(self.size)]

    def shard(self, rows: int, key: str) -> "Shard":
        """Split a minibatch of `rows` among the ranks. `key` names that setting in errors."""
        if rows < self.size:
            raise InputError(f"{key} is too small to share among {self.size} learner ranks. Raise it.")
        return Shard(self, rows)


class Shard:
    """This rank's part of a minibatch: `rows` of the `whole`. With one rank, it adds nothing to a step."""

    def __init__(self, ranks: Ranks, whole: int) -> None:
        self.ranks, self.whole, self.is_whole = ranks, whole, ranks.size == 1
        self.rows = ranks.split(whole)[ranks.rank]
        self.fraction = self.rows / whole

    def mean(self, own_mean: "Tensor") -> "Tensor":
        """Turn a mean over this rank's rows into the mean over all rows."""
        return own_mean if self.is_whole else self.ranks.sum(own_mean, self.fraction)


ALONE = Ranks()
WHOLE = Shard(ALONE, 1)
