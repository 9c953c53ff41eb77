"""A `Tower` with an encoder, for acting on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from distrl.core.specs import Array, Arrays
from distrl.networks.encoders import ConcatEncoder
from distrl.networks.forward import Forward, Result
from distrl.networks.tower import Tower, load_tower

_LEAST_PACKED = 1 << 14  # weights; the layout of fewer takes no time worth saving
# oneDNN generates and keeps code for each batch size. A search has hundreds, so later ones are rounded up.
_EXACT_SIZES, _SIZE_STEP = 4, 8
_onednn: Any = torch.ops.mkldnn


class CpuTower(Forward):
    def __init__(self, tower: Tower) -> None:
        """`tower` is frozen."""
        self._tower, self._packed = tower, []
        self._sizes: set[int] = set()
        for layer in tower.modules() if isinstance(tower.encoder, ConcatEncoder) else ():
            if isinstance(layer, nn.Linear | nn.Conv2d) and _is_worth_packing(layer.weight):
                layer.weight = PackedWeight(layer.weight.data, requires_grad=False)
                self._packed.append(layer.weight)

    def load(self, weights: Arrays, *names: str) -> None:
        load_tower(self._tower, weights, *names)
        for weight in self._packed:
            vars(weight).pop("packed", None)

    @torch.no_grad()
    def __call__(self, inputs: Arrays, state: Array | None) -> Result:
        rows = len(inputs[self._tower.input_names[0]])
        if len(self._sizes) < _EXACT_SIZES:
            self._sizes.add(rows)
        padding = 0 if rows in self._sizes else -rows % _SIZE_STEP
        tensors = {name: _tensor(inputs[name], padding) for name in self._tower.input_names}
        output, after = self._tower.step(tensors, None if state is None else _tensor(state, padding))
        return output.numpy()[:rows], None if after is None else after.numpy()[:rows]


class PackedWeight(nn.Parameter):
    """Keeps a copy in the layout that oneDNN computes from, which torch would make again in each call.

    For the dense layer of `nature_cnn` and an actor's batch, that takes longer than the product does.
    """

    packed: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            product = None if kwargs else _PRODUCTS.get((func, len(args)))
            return product(*args) if product else func(*args, **kwargs or {})


def _linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Any:
    if weight.packed is None:
        weight.packed = _onednn._reorder_linear_weight(weight, len(x))
    return _onednn._linear_pointwise(x, weight.packed, bias, "none", [], "")


def _convolution(x: Tensor, weight: PackedWeight, bias: Tensor | None, stride: Any, padding: Any) -> Any:
    geometry = padding, stride, (1, 1), 1
    if weight.packed is None:
        weight.packed = _onednn._reorder_convolution_weight(weight, *geometry, x.shape)
    return _onednn._convolution_pointwise(x, weight.packed, bias, *geometry, "none", [], "")


_PRODUCTS: dict[tuple[Any, int], Callable[..., Any]] = {  # by function and number of arguments
    (functional.linear, 3): _linear,
    (functional.conv2d, 5): _convolution,
}


def _is_worth_packing(weight: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available() and weight.numel() >= _LEAST_PACKED


def _tensor(array: Array, padding: int) -> Tensor:
    if padding:
        array = np.concatenate([array, np.zeros((padding, *array.shape[1:]), array.dtype)])
    return torch.from_numpy(np.require(array, requirements=["C", "A", "W"]))
