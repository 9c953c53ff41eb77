"""The collective operations of data-parallel learners. Each rank has all the data, and trains on a shard."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from distrl.core.errors import InputError, RunError
from distrl.core.specs import Arrays

if TYPE_CHECKING:
    from torch import Tensor

Rows = TypeVar("Rows", bound=Any)  # an array or a tensor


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

    def span(self, count: int) -> range:
        """This rank's part of `range(count)`. The parts differ by one at most."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def shard(self, rows: int, key: str) -> "Shard":
        """Split a minibatch of `rows` among the ranks. `key` names that setting in errors."""
        if rows < self.size:
            raise InputError(f"{key} is too small to share among {self.size} learner ranks. Raise it.")
        return Shard(self, rows)


class Shard:
    """This rank's rows of a minibatch. With one rank, no method adds an operation to a step."""

    def __init__(self, ranks: Ranks, rows: int) -> None:
        self.ranks, self.whole, self.is_whole = ranks, rows, ranks.size == 1
        span = ranks.span(rows)
        self.rows, self.fraction = slice(span.start, span.stop), len(span) / rows

    def of(self, whole: Rows) -> Rows:
        """[minibatch, row] -> [minibatch, own row]"""
        own: Rows = whole if self.is_whole else whole[:, self.rows]
        return own

    def mean(self, own_mean: "Tensor") -> "Tensor":
        """Turn a mean over this rank's rows into the mean over all rows."""
        return own_mean if self.is_whole else self.ranks.sum(own_mean, self.fraction)

    def noise(self, draw_like: Callable[["Tensor"], "Tensor"], own: "Tensor") -> "Tensor":
        """Draw noise like `own` [row, ...]. Each row gets the same noise as it would with a single rank."""
        if self.is_whole:
            return draw_like(own)
        return draw_like(own.new_zeros(self.whole, *own.shape[1:]))[self.rows]


ALONE = Ranks()
WHOLE = Shard(ALONE, 1)
