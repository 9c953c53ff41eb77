"""Gradient clipping and Adam on flat vectors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from distrl.compute.fusions import quick_sqrt

_BETA_1, _BETA_2 = 0.9, 0.999
EPSILON = 1e-5
# The moments of a dead ReLU's weights would decay into subnormal numbers, which are very slow on a CPU.
_NEVER_ZERO = 1e-15


class AdamState(NamedTuple):
    mean: Tensor  # [parameter]
    square: Tensor  # [parameter]
    steps: Tensor  # []

    @staticmethod
    def zeros_like(parameters: Tensor) -> "AdamState":
        return AdamState(torch.zeros_like(parameters), torch.zeros_like(parameters), parameters.new_zeros(()))


def clip_norm(gradient: Tensor, max_norm: float | None) -> tuple[Tensor, Tensor]:
    """The gradient scaled down to at most `max_norm`, and its norm before that."""
    norm = torch.linalg.vector_norm(gradient)
    if max_norm is None:
        return gradient, norm
    return gradient * (max_norm / (norm + 1e-6)).clamp(max=1.0), norm


def adam_step(
    parameters: Tensor, gradient: Tensor, state: AdamState, learning_rate: Tensor, epsilon: float = EPSILON
) -> None:
    """Kingma and Ba (2015), algorithm 1, in place, in operations that a graph can hold."""
    state.steps.add_(1)
    gradient = gradient + _NEVER_ZERO
    state.mean.lerp_(gradient, 1 - _BETA_1)
    state.square.lerp_(gradient * gradient, 1 - _BETA_2)
    # -expm1(t log b) is 1 - b^t without the cancellation that float32 suffers in the first steps.
    mean_correction = -torch.expm1(state.steps * math.log(_BETA_1))
    square_correction = -torch.expm1(state.steps * math.log(_BETA_2))
    # The corrections go into two numbers (the paper's section 2). Stacked, they are stored, where a compiler
    # would compute them again for each parameter.
    scale = square_correction.sqrt()
    rate, floor = torch.stack([learning_rate * scale / mean_correction, epsilon * scale])
    parameters.sub_(state.mean / (quick_sqrt(state.square) + floor) * rate)


def fused_adam_step(parameters: Tensor, gradient: Tensor, state: AdamState, learning_rate: float) -> None:
    """The same in one pass of torch's own kernel, for a step that no compiler will fuse."""
    adam(
        *([parameters], [gradient], [state.mean], [state.square], [], [state.steps]),
        fused=True,
        lr=float(learning_rate),
        beta1=_BETA_1,
        beta2=_BETA_2,
        weight_decay=_NEVER_ZERO * 1e3,  # adds that times the weight to its gradient
        eps=EPSILON,
        amsgrad=False,
        maximize=False,
    )
