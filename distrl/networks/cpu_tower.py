"""A `Tower` with an encoder, for acting on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

from distrl.compute.torch_internals import PackedWeight, can_use_internals
from distrl.compute.transfer import as_tensor
from distrl.core.specs import Array, Arrays
from distrl.networks.encoders import ConcatEncoder
from distrl.networks.forward import Forward, Result
from distrl.networks.tower import Tower, load_tower

_MIN_PACKED = 1 << 14  # weights; packing fewer saves no time
# oneDNN generates and keeps code for each batch size. A search has hundreds, so later ones are rounded up.
_EXACT_SIZES, _SIZE_STEP = 4, 8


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
            weight.packed = None

    @torch.no_grad()
    def __call__(self, inputs: Arrays, state: Array | None) -> Result:
        rows = len(inputs[self._tower.input_names[0]])
        if len(self._sizes) < _EXACT_SIZES:
            self._sizes.add(rows)
        padding = 0 if rows in self._sizes else -rows % _SIZE_STEP
        tensors = {name: _padded(inputs[name], padding) for name in self._tower.input_names}
        output, after = self._tower.step(tensors, None if state is None else _padded(state, padding))
        return output.numpy()[:rows], None if after is None else after.numpy()[:rows]


def _is_worth_packing(weight: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    can_pack = can_use_internals() and is_x86 and torch.backends.mkldnn.is_available()
    return can_pack and weight.numel() >= _MIN_PACKED


def _padded(array: Array, padding: int) -> Tensor:
    if padding:
        array = np.concatenate([array, np.zeros((padding, *array.shape[1:]), array.dtype)])
    return as_tensor(array)
