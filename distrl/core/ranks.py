"""Several learners that make each update together. Each has all the data, and works on a portion of it."""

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
    """The form for one learner, which does nothing. All ranks must make the same calls in the same order."""

    rank, size = 0, 1

    def poll(self, *numbers: int) -> list[list[int]]:
        """The few numbers that each rank gave, in the order of the ranks."""
        return [list(numbers)]

    def gather(self, arrays: Arrays) -> list[Arrays]:
        """The same for arrays, whose names and shapes may differ."""
        return [arrays]

    def sum(self, tensor: "Tensor", weight: float = 1.0) -> "Tensor":
        """Of `weight * tensor` over the ranks. It has a gradient, and a compiled step can hold it."""
        return tensor

    def align(self, tensors: Sequence["Tensor"]) -> None:
        """Overwrites them with rank 0's."""

    def explaining(self) -> AbstractContextManager[None]:
        """Whatever fails within, the others are not left waiting. They raise `RankLost`, saying why."""
        return nullcontext()

    def from_first(self, make: Callable[[], Arrays]) -> Arrays:
        """What `make` returns on rank 0, which alone calls it."""
        return self.gather({} if self.rank else make())[0]

    def span(self, count: int) -> range:
        """This rank's part of `range(count)`. The parts differ by one at most."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def shard(self, rows: int, key: str) -> "Shard":
        """`key` sets `rows` in a config."""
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
        """From a mean over this rank's rows, that over all."""
        return own_mean if self.is_whole else self.ranks.sum(own_mean, self.fraction)

    def noise(self, draw_like: Callable[["Tensor"], "Tensor"], own: "Tensor") -> "Tensor":
        """For `own` [row, ...]. Ranks draw alike, so each row gets the noise that one rank would give it."""
        if self.is_whole:
            return draw_like(own)
        return draw_like(own.new_zeros(self.whole, *own.shape[1:]))[self.rows]


ALONE = Ranks()
WHOLE = Shard(ALONE, 1)
