"""Gradient clipping, Adam and a whole gradient step on flat vectors, in operations that a graph can hold."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from distrl.compute.flat import FlatParameters
from distrl.compute.fusions import adam_update
from distrl.compute.step import CompiledStep
from distrl.compute.transfer import download
from distrl.core.interfaces import CompileMode
from distrl.core.parameters import Weights, prefixed, section
from distrl.core.ranks import WHOLE, Shard
from distrl.core.specs import Arrays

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
    # -expm1(t log b) is 1 - b^t without the cancellation that float32 suffers in the first steps.
    mean_correction = -torch.expm1(state.steps * math.log(_BETA_1))
    square_correction = -torch.expm1(state.steps * math.log(_BETA_2))
    # The corrections go into two numbers (the paper's section 2). Stacked, they are stored, where a compiler
    # would compute them again for each parameter.
    scale = square_correction.sqrt()
    scales = torch.stack([learning_rate * scale / mean_correction, epsilon * scale])
    constants = 1 - _BETA_1, 1 - _BETA_2, _NEVER_ZERO
    adam_update(parameters, state.mean, state.square, gradient, scales, constants)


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


class FlatOptimizer:
    def __init__(
        self,
        module: nn.Module,
        max_grad_norm: float | None,
        optimizer: Literal["adam", "sgd"] = "adam",
        epsilon: float = EPSILON,
        shard: Shard = WHOLE,
    ) -> None:
        """With several ranks, a loss and its metrics are means over this rank's `shard` of the rows."""
        self._shard = shard
        self.parameters = FlatParameters(module)
        self.vector = vector = self.parameters.vector
        # A user's module may ignore the seed.
        shard.ranks.broadcast([vector, *self.parameters.constants.values()])
        self.learning_rate = vector.new_zeros(())
        # Gets a step's metrics before the weights move, and may change `learning_rate` in place.
        self.before_step: Callable[[Tensor], None] = lambda metrics: None
        self._adam = AdamState.zeros_like(vector)
        self._vectors = {"weights": vector, "adam_mean": self._adam.mean, "adam_square": self._adam.square}
        self._max_grad_norm, self._optimizer, self._epsilon = max_grad_norm, optimizer, epsilon
        self._apart: list[int] = []  # the lengths of the parts that are clipped separately

    def clip_apart(self, last_part: nn.Module) -> None:
        """Clips the gradient of the module's last child by its own norm, and the rest by theirs."""
        size = sum(one.numel() for one in last_part.parameters() if one.requires_grad)
        self._apart = [len(self.vector) - size, size]

    def minimize(self, loss: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        """One gradient step. `loss` returns the scalar to minimise and a vector of metrics.

        Returns those metrics, followed by the gradient's norm before clipping.
        """
        gradient, metrics = self.parameters.gradient(self.vector, loss)
        if not self._shard.is_whole:
            both = self._shard.mean(torch.cat([gradient, metrics]))
            gradient, metrics = both[: len(gradient)], both[len(gradient) :]
        self.before_step(metrics)
        if self._apart:
            parts, norms = zip(
                *(clip_norm(one, self._max_grad_norm) for one in gradient.split(self._apart)), strict=True
            )
            gradient, norm = torch.cat(parts), torch.linalg.vector_norm(torch.stack(norms))
        else:
            gradient, norm = clip_norm(gradient, self._max_grad_norm)
        if self._optimizer == "sgd":
            self.vector.sub_(gradient * self.learning_rate)
        else:
            adam_step(self.vector, gradient, self._adam, self.learning_rate, self._epsilon)
        return torch.cat([metrics, norm[None]])

    def realign(self) -> None:
        """Takes rank 0's weights. Rounding differences add up there, but fade in Adam's moments."""
        self._shard.ranks.broadcast([self.vector])

    def state(self) -> Arrays:
        state = {"adam_steps": np.array(self._adam.steps.item())}
        for name, vector in self._vectors.items():
            state |= prefixed(name, self.parameters.export(vector.cpu()))  # one read-back
        constants = {name: tensor.cpu().numpy().copy() for name, tensor in self.parameters.constants.items()}
        return state | prefixed("constants", constants)

    def download_networks(self) -> Callable[[], Arrays]:
        """Begins to copy the weights and constants. The function returns them under their keys in `state`."""
        vector, layout = download(self.vector.clone()), self.parameters.layout
        constants = {name: download(one.clone()) for name, one in self.parameters.constants.items()}
        return lambda: (
            prefixed("weights", Weights(vector(), layout).named())
            | prefixed("constants", {name: wait() for name, wait in constants.items()})
        )

    def load(self, state: Arrays) -> None:
        self._adam.steps.fill_(float(state["adam_steps"]))
        for name, vector in self._vectors.items():
            self.parameters.restore(vector, section(name, state))
        for name, array in section("constants", state).items():
            self.parameters.constants[name].copy_(torch.tensor(array))


class Trainer(FlatOptimizer):
    """Forward, backward, clip and Adam for `module`, as one `CompiledStep`.

    `loss(*data, *inputs)` calls the module, and returns the scalar to minimise and a vector of metrics
    to report. `data` are tensors that the caller refills in place; `inputs` are the arguments of `step`.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., tuple[Tensor, Tensor]],
        data: Sequence[Tensor],
        max_grad_norm: float,
        mode: CompileMode,
        shard: Shard = WHOLE,
    ) -> None:
        super().__init__(module, max_grad_norm, shard=shard)
        self.step = CompiledStep(
            lambda _, *arguments: self.minimize(lambda: loss(*arguments)), (self.vector, *data), mode
        )
