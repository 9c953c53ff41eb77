"""The activations that `network.activation` names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distrl.core.machine import is_amd


class TanhBySigmoid(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1, to 2e-7 in float32."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        gradient: Tensor = torch.ops.aten.tanh_backward(*gradients, *context.saved_tensors)
        return gradient


def _tanh_on_amd(x: Tensor) -> Tensor:
    """torch leaves tanh to Intel's MKL, which there takes ten times as long as torch's own sigmoid."""
    y: Tensor = TanhBySigmoid.apply(x) if x.is_cpu and not torch.compiler.is_exporting() else x.tanh()
    return y


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh_on_amd if is_amd() else torch.tanh,
    "relu": torch.relu,
    "swish": torch.nn.functional.silu,
    "elu": torch.nn.functional.elu,
}
