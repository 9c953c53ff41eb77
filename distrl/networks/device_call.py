"""A function of a batch on a device, called with arrays: one upload, one graph and one read-back."""

from collections.abc import Callable

import torch
from torch import Tensor

from distrl.compute.step import CompiledStep
from distrl.core.interfaces import CompileMode
from distrl.core.specs import Array, Arrays, ArraySpec

_LEAST_STEP = 8  # in rows
_ALIGNMENT = 256  # in bytes; kernels read whole vectors from addresses that are multiples of this

Function = Callable[[dict[str, Tensor]], Tensor]


def padded_rows(rows: int) -> int:
    """One of four sizes for each doubling, so that a search's batches of any size need few graphs."""
    step = max(1 << rows.bit_length() >> 3, _LEAST_STEP)
    return max(-(-rows // step), 1) * step


class DeviceCall:
    """`function` takes tensors [row, ...] by name to one tensor [row, ...], and treats each row apart."""

    def __init__(self, function: Function, device: torch.device, mode: CompileMode) -> None:
        self._function, self._device, self._mode = function, device, mode
        self._graphs: dict[object, _Graph] = {}

    def start(self, arrays: Arrays) -> Callable[[], Array]:
        """Returns a function that waits for the result. Several calls may be under way."""
        rows = len(next(iter(arrays.values())))
        size = padded_rows(rows)
        key = size, *((name, one.shape[1:], one.dtype) for name, one in arrays.items())
        if (graph := self._graphs.get(key)) is None:
            specs = {name: ArraySpec((size, *one.shape[1:]), one.dtype.name) for name, one in arrays.items()}
            graph = self._graphs[key] = _Graph(self._function, specs, self._device, self._mode)
        return graph.start(arrays, rows)


class _Graph:
    """For one size. Its inputs are views of one block of bytes, which each call overwrites.

    Both copies go through the stream that computes, so a call cannot overtake the one before it. torch keeps
    a pool of pinned buffers, and reuses one only once the copy from it has ended.
    """

    def __init__(
        self, function: Function, specs: dict[str, ArraySpec], device: torch.device, mode: CompileMode
    ) -> None:
        self._specs, self._places, end = specs, {}, 0
        for name, spec in specs.items():
            self._places[name] = slice(end, end + spec.nbytes)
            end += -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._block = block = torch.empty(end, dtype=torch.uint8, device=device)
        inputs = {
            name: block[self._places[name]].view(getattr(torch, dtype)).view(shape)
            for name, (shape, dtype) in specs.items()
        }
        with torch.cuda.device_of(block):
            self._step = CompiledStep(lambda _: function(inputs), (block,), mode)

    @torch.no_grad()
    def start(self, arrays: Arrays, rows: int) -> Callable[[], Array]:
        is_cuda = self._block.is_cuda
        staged = torch.empty(len(self._block), dtype=torch.uint8, pin_memory=is_cuda)
        staged_bytes = staged.numpy()
        for name, (shape, dtype) in self._specs.items():
            padded = staged_bytes[self._places[name]].view(dtype).reshape(shape)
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
