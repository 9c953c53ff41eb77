"""What an algorithm adds so that `distrl export` can write its policy."""

from typing import TYPE_CHECKING, Protocol, runtime_checkable

from distrl.core.specs import Arrays

if TYPE_CHECKING:
    from torch import Tensor, nn

Tensors = dict[str, "Tensor"]


@runtime_checkable
class Exportable(Protocol):
    def exported(self, weights: Arrays) -> "nn.Module":
        """The acting half's `exploit` with these weights, as a module from `Tensors` to `Tensors`."""
