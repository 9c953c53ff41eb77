"""A narrow perceptron whose two passes a native build can each replace with one kernel.

Layer by layer, every activation makes several trips through the outer caches. The other forms run the very
operations that autograd would.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distrl.compute.program import fusable

FORWARD, BACKWARD = "perceptron", "perceptron_backward"
MOST_LAYERS, MOST_WIDTH = 5, 128  # wider weights leave the first cache, and BLAS then does as well
_MOST_INPUTS, _WIDTH_STEP = 512, 16

_GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # from a gradient and the activation's output
    "tanh": torch.ops.aten.tanh_backward,
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
}


def is_narrow(sizes: Sequence[int], activation: str) -> bool:
    inputs, *hidden, outputs = sizes
    return (
        activation in _GATES
        and 0 < len(hidden) < MOST_LAYERS
        and 0 < inputs <= _MOST_INPUTS
        and max(*hidden, outputs) <= MOST_WIDTH
        and not any(width % _WIDTH_STEP for width in hidden)
    )


class Perceptron(torch.autograd.Function):
    """x [row, input], which gets no gradient -> [row, output]. Parameters are weights and biases in turn."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, name: str, activation: Callable[[Tensor], Tensor], *parameters: Tensor
    ) -> Tensor:
        *hidden, output = fusable(FORWARD, lambda: _forward(x, parameters, activation), x, parameters, name)
        context.kept = [x, *hidden], parameters, name
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parameters, name = context.kept
        arguments = gradients[0], inputs, parameters, name
        return None, None, None, *fusable(BACKWARD, partial(_backward, *arguments), *arguments)


def _forward(x: Tensor, parameters: Sequence[Tensor], activation: Callable[[Tensor], Tensor]) -> list[Tensor]:
    outputs = []
    for index in range(0, len(parameters) - 2, 2):
        outputs.append(x := activation(functional.linear(x, *parameters[index : index + 2])))
    return [*outputs, functional.linear(x, *parameters[-2:])]


def _backward(
    gradient: Tensor, inputs: Sequence[Tensor], parameters: Sequence[Tensor], activation: str
) -> list[Tensor]:
    gradients: list[Tensor] = []
    for layer in reversed(range(len(inputs))):
        gradients[:0] = gradient.t().mm(inputs[layer]), gradient.sum(0)
        if layer:
            gradient = _GATES[activation](gradient.mm(parameters[2 * layer]), inputs[layer])
    return gradients
