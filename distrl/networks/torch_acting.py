"""Runs towers with torch for acting: those with an encoder on a CPU, and any on a GPU."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from distrl.compute.step import CompiledStep
from distrl.compute.torch_internals import PackedWeight, can_use_internals
from distrl.compute.transfer import ByteBlock, Uploader, as_tensor
from distrl.core.interfaces import CompileMode
from distrl.core.specs import Array, Arrays, ArraySpec
from distrl.networks.encoders import ConcatEncoder
from distrl.networks.forward import ActingNetwork, Result
from distrl.networks.shapes import MEMORY
from distrl.networks.tower import Tower, load_tower, tower_tensors

_MIN_PACKED = 1 << 14  # weights; packing fewer saves no time
# oneDNN generates and keeps code for each batch size. A search has hundreds, so later ones are rounded up.
_EXACT_SIZES, _SIZE_STEP = 4, 8
_MIN_PADDING_STEP = 8  # in rows, on a device

Function = Callable[[dict[str, Tensor]], Tensor]


class CpuTower(ActingNetwork):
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


class DeviceTowers(ActingNetwork):
    is_asynchronous = True

    def __init__(self, towers: Sequence[Tower], device: torch.device, mode: CompileMode) -> None:
        """Moves the `towers` to the device."""
        self._towers, self._device, self._mode = [tower.to(device) for tower in towers], device, mode
        self._read = list(dict.fromkeys(name for tower in towers for name in tower.input_names))
        self._upload, self._call = Uploader(device), DeviceCall(self._step, device, mode)

    def load(self, weights: Arrays, *names: str) -> None:
        """In place, since the graphs hold the addresses."""
        targets: dict[str, Tensor] = {}
        for tower, name in zip(self._towers, names, strict=True):
            targets |= tower_tensors(tower, name, weights)
        uploaded = self._upload.arrays({name: weights[name] for name in targets})
        for name, target in targets.items():
            target.copy_(uploaded[name])

    def __call__(self, inputs: Arrays, state: Array | None) -> Result:
        return self.start(inputs, state)()

    def start(self, inputs: Arrays, state: Array | None) -> Callable[[], Result]:
        read = {name: inputs[name] for name in self._read}
        if state is None:
            wait = self._call.start(read)
            return lambda: (wait(), None)
        wait, size = self._call.start(read | {MEMORY: state}), state.shape[1]
        return lambda: ((both := wait())[:, :-size], both[:, -size:])

    def without_critic(self) -> ActingNetwork:
        return self if len(self._towers) == 1 else DeviceTowers(self._towers[:1], self._device, self._mode)

    def _step(self, inputs: dict[str, Tensor]) -> Tensor:
        """All outputs, then all states."""
        count = len(self._towers)
        before = inputs[MEMORY].chunk(count, 1) if MEMORY in inputs else [None] * count
        steps = [tower.step(inputs, state) for tower, state in zip(self._towers, before, strict=True)]
        pieces = [output for output, _ in steps] + [state for _, state in steps if state is not None]
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


def padded_rows(rows: int) -> int:
    """One of four sizes for each doubling, so that a search's batches of any size need few graphs."""
    step = max(1 << rows.bit_length() >> 3, _MIN_PADDING_STEP)
    return max(-(-rows // step), 1) * step


class DeviceCall:
    """`function` takes tensors [row, ...] by name to one tensor [row, ...], and treats rows independently."""

    def __init__(self, function: Function, device: torch.device, mode: CompileMode) -> None:
        self._function, self._device, self._mode = function, device, mode
        self._graphs: dict[object, _SizedCall] = {}

    def start(self, arrays: Arrays) -> Callable[[], Array]:
        """Returns a function that waits for the result. Several calls may be under way."""
        rows = len(next(iter(arrays.values())))
        size = padded_rows(rows)
        key = size, *((name, one.shape[1:], one.dtype) for name, one in arrays.items())
        if (graph := self._graphs.get(key)) is None:
            specs = {name: ArraySpec((size, *one.shape[1:]), one.dtype.name) for name, one in arrays.items()}
            graph = self._graphs[key] = _SizedCall(self._function, specs, self._device, self._mode)
        return graph.start(arrays, rows)


class _SizedCall:
    """For one size. Its inputs are views of one block of bytes, which each call overwrites.

    Both copies go through the stream that computes, so a call cannot overtake the one before it. torch keeps
    a pool of pinned buffers, and reuses one only once the copy from it has ended.
    """

    def __init__(
        self, function: Function, specs: dict[str, ArraySpec], device: torch.device, mode: CompileMode
    ) -> None:
        self._layout = ByteBlock(specs)
        self._block = block = torch.empty(self._layout.size, dtype=torch.uint8, device=device)
        inputs = self._layout.tensors(block)
        with torch.cuda.device_of(block):
            self._step = CompiledStep(lambda _: function(inputs), (block,), mode)

    @torch.no_grad()
    def start(self, arrays: Arrays, rows: int) -> Callable[[], Array]:
        is_cuda = self._block.is_cuda
        staged, targets = self._layout.staged(pinned=is_cuda)
        for name, padded in targets.items():
            padded[:rows], padded[rows:] = arrays[name], 0
        with torch.cuda.device_of(self._block):  # does nothing for another kind of device
            self._block.copy_(staged, non_blocking=is_cuda)
            result = self._step().to("cpu", non_blocking=is_cuda, copy=True)
            copied = torch.cuda.current_stream().record_event() if is_cuda else None

        def wait() -> Array:
            if copied:
                copied.synchronize()
            return result.numpy()[:rows]

        return wait
