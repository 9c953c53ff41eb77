"""What an episode keeps from one step to the next, as tensors that go in and come out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from distrl.core.interfaces import Tensors

STARTED = "started"


class State:
    """For one step. Zeros stand for an episode's start, whatever a part would start from.

    With nothing `given`, every row is at its start, and `kept` then shows which tensors there are.
    """

    def __init__(self, given: Mapping[str, Tensor], rows: int) -> None:
        self._given, self.rows = given, rows
        self.kept: Tensors = {}

    def recall(self, name: str, first: Tensor) -> Tensor:
        """What the last step kept, or at an episode's start `first`, which is [row or 1, ...]."""
        if name not in self._given:
            return first.expand(self.rows, *first.shape[1:])
        return self.unless_starting(self._given[name], _storable(first)).to(first.dtype)

    def unless_starting(self, values: Tensor, first: Tensor) -> Tensor:
        started = self._given.get(STARTED, torch.zeros(self.rows)) != 0
        self._mark_started()
        return torch.where(started.reshape(-1, *[1] * (values.dim() - 1)), values, first)

    def keep(self, name: str, values: Tensor) -> None:
        self._mark_started()
        self.kept[name] = _storable(values)

    def _mark_started(self) -> None:
        if STARTED not in self.kept:
            self.kept[STARTED] = torch.ones(self.rows)


def _storable(values: Tensor) -> Tensor:
    """ONNX Runtime cannot choose between tensors of bool."""
    return values.to(torch.uint8) if values.dtype == torch.bool else values
