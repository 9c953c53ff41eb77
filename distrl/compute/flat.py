"""A module's parameters as one vector."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distrl.compute.transfer import download
from distrl.core.parameters import Weights, with_shape
from distrl.core.specs import Array, Arrays

Result = TypeVar("Result")


class DownloadedWeights(Weights):
    """A copy of `tensors` as they are now, which reaches the host while the device keeps working.

    The device also tells whether they are finite, in one more number at the buffer's end.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.layout = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        pieces = [tensor.detach().reshape(-1).float() for tensor in tensors.values()]
        buffer = torch.cat([*pieces, pieces[0].new_zeros(1)])
        buffer[-1] = buffer.mul(0).sum()  # NaN unless all are finite
        self.is_ready = buffer.is_cpu
        self._buffer, self._wait = buffer, download(buffer)

    def tensors(self) -> dict[str, Tensor]:
        """The same weights, still on their device."""
        pieces = self._buffer[:-1].split([math.prod(shape) for shape in self.layout.values()])
        return {
            name: one.view(tuple(shape))
            for (name, shape), one in zip(self.layout.items(), pieces, strict=True)
        }

    @property
    def flat(self) -> Array:
        return self._wait()[:-1]

    @property
    def is_finite(self) -> bool:
        return bool(self._wait()[-1] == 0)


class _Caller(nn.Module):
    """Lets `functional_call`, which only knows `forward`, run any function of a module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FlatParameters:
    """Moves a module's trained parameters into `vector`; the module goes on working on views of it.

    Its buffers and frozen parameters are `constants`. They may have been drawn at random, so they are sent
    with the weights. One that holds an infinity is a mask that every process makes alike, and is not sent.
    """

    def __init__(self, module: nn.Module) -> None:
        self._caller = _Caller(module)
        trained = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        self.constants = {
            name: tensor.detach()
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
            if name not in trained and tensor.isfinite().all()
        }
        self.layout = {name: tuple(tensor.shape) for name, tensor in trained.items()}
        self._sizes = [tensor.numel() for tensor in trained.values()]
        self.vector = torch.cat([tensor.detach().reshape(-1) for tensor in trained.values()])
        for tensor, view in zip(trained.values(), self._views(self.vector).values(), strict=True):
            tensor.data = view

    def gradient(self, vector: Tensor, loss: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """`loss` returns a scalar and metrics. Returns its flat gradient at `vector`, and the metrics."""
        leaves = {
            f"module.{name}": view.requires_grad_() for name, view in self._views(vector.detach()).items()
        }
        with torch.enable_grad():
            value, metrics = torch.func.functional_call(self._caller, leaves, (loss,))
            gradients = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        # In some versions of torch, the zeros for an unused parameter require a gradient themselves.
        return torch.cat([gradient.reshape(-1) for gradient in gradients]).detach(), metrics.detach()

    def call(self, vector: Tensor, function: Callable[[], Result]) -> Result:
        """`function()`, while the module has the parameters `vector`, which get no gradient."""
        views = {f"module.{name}": view for name, view in self._views(vector).items()}
        result: Result = torch.func.functional_call(self._caller, views, (function,))
        return result

    def tensors(self) -> dict[str, Tensor]:
        return self._views(self.vector) | self.constants

    def export(self, vector: Tensor) -> Arrays:
        """Any vector of this layout by parameter name, so that stored state does not depend on the order."""
        return {name: view.cpu().numpy().copy() for name, view in self._views(vector).items()}

    def restore(self, vector: Tensor, arrays: Arrays) -> None:
        for name, view in self._views(vector).items():
            view.copy_(torch.tensor(with_shape(arrays, name, view.shape)))

    def _views(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.layout.items(), vector.split(self._sizes), strict=True)
        return {name: piece.view(shape) for (name, shape), piece in pieces}
