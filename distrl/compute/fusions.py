"""Operations that the native form replaces with one kernel each. The other forms run plain torch for them.

The main one is a narrow perceptron's forward and backward pass. Layer by layer, every activation would make
several passes through the outer caches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distrl.compute.program import fusable

ADAM, FORWARD, BACKWARD = "adam", "perceptron", "perceptron_backward"
_MAX_LAYERS, _MAX_WIDTH = 5, 128  # wider weights leave the L1 cache, and BLAS then does as well
_MAX_INPUTS, _WIDTH_STEP = 512, 16

# Each takes a gradient and the activation's output.
ACTIVATION_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "tanh": torch.ops.aten.tanh_backward,
    "relu": partial(torch.ops.aten.threshold_backward, threshold=0),
    "elu": lambda gradient, output: torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, output),
}


def adam_update(
    parameters: Tensor,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    scales: Tensor,
    constants: tuple[float, float, float],
) -> None:
    """Moves Adam's moments and the parameters, all [parameter], in place.

    `scales` [2] are the rate and the floor of the divisor. `constants` are the new gradient's weight in each
    moment, and an offset that is added to it.
    """

    def plain() -> list[Tensor]:
        (rate, floor), (mean_weight, square_weight, offset) = scales, constants
        shifted = gradient + offset
        mean.lerp_(shifted, mean_weight)
        square.lerp_(shifted * shifted, square_weight)
        # torch leaves sqrt to Intel's MKL, which on AMD takes several times as long as these two of its own.
        parameters.sub_(mean / (square.rsqrt().reciprocal() + floor) * rate)
        return []

    fusable(ADAM, plain, parameters, mean, square, gradient, scales, constants)


def is_narrow(sizes: Sequence[int], activation: str) -> bool:
    """Whether the kernel takes a network with these layer sizes, inputs first."""
    inputs, *hidden, outputs = sizes
    return (
        activation in ACTIVATION_GRADIENTS
        and 0 < len(hidden) < _MAX_LAYERS
        and 0 < inputs <= _MAX_INPUTS
        and max(*hidden, outputs) <= _MAX_WIDTH
        and not any(width % _WIDTH_STEP for width in hidden)
    )


class Perceptron(torch.autograd.Function):
    """x [row, input], which gets no gradient -> [row, output]. Parameters are weights and biases in turn."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, name: str, activation: Callable[[Tensor], Tensor], *parameters: Tensor
    ) -> Tensor:
        *hidden, output = fusable(FORWARD, lambda: _forward(x, parameters, activation), x, parameters, name)
        context.saved = [x, *hidden], parameters, name
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parameters, name = context.saved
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
            gradient = ACTIVATION_GRADIENTS[activation](gradient.mm(parameters[2 * layer]), inputs[layer])
    return gradients
