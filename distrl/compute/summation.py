"""A sum over the learner ranks as an operation of torch, so that every form of a step can hold it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# An operation takes only tensors, so it finds the process's group here.
_sum_in_place: list[Callable[[Tensor], None]] = []


def _summed(tensor: Tensor) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    _sum_in_place[0](result)
    return result


_library: Any = torch.library.Library("distrl", "FRAGMENT")
_library.define("sum_over_ranks(Tensor tensor) -> Tensor")
_library.impl("sum_over_ranks", _summed, "CompositeExplicitAutograd")
_library.impl("sum_over_ranks", lambda tensor: tensor.new_empty(tensor.shape), "Meta")


class Summation:
    """Each sum carries a zero that came out of the one before. A compiler can then neither reorder nor
    drop one, so ranks whose steps are in different forms still meet in the same sums.
    """

    def __init__(self, sum_in_place: Callable[[Tensor], None], device: torch.device) -> None:
        _sum_in_place[:] = [sum_in_place]
        self._baton = torch.zeros(1, device=device)

    def __call__(self, tensor: Tensor, weight: float) -> Tensor:
        result: Tensor = _Differentiable.apply(tensor, weight, self._baton)
        return result


class _Differentiable(torch.autograd.Function):
    """The ranks' gradients will be summed with the same weights, so each rank carries its gradient divided
    by its weight. In those units, the backward pass is the forward pass again.
    """

    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: float, baton: Tensor) -> Tensor:
        context.weight, context.baton = weight, baton
        return _in_turn(tensor * weight, baton)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _in_turn(gradients[0] * context.weight, context.baton), None, None


def _in_turn(tensor: Tensor, baton: Tensor) -> Tensor:
    summed: Tensor = torch.ops.distrl.sum_over_ranks(torch.cat([tensor.reshape(-1), baton]))
    baton.copy_(summed[-1:])
    return summed[:-1].view(tensor.shape)
