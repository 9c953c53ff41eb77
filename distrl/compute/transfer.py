"""Asynchronous copies between the host and a device."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distrl.core.fragment import Fragment, Upload
from distrl.core.specs import Array, Arrays, ArraySpec

_ALIGNMENT = 256  # in bytes; kernels read whole vectors from addresses that are multiples of this


class Uploader:
    """Puts arrays on `device`, from any thread. On a CPU an array and its tensor share their memory.

    Elsewhere, the arrays of one call travel in one copy. On a GPU it goes through a pinned buffer and a
    stream of its own. torch keeps a pool of such buffers, and reuses one once the copy from it has ended.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _copy_stream(device, "up") if device.type == "cuda" else None

    def __call__(self, array: Array) -> Tensor:
        return self.arrays({"": array})[""]

    def arrays(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        return self.start(arrays).tensors()

    def prefetch(self, batch: Fragment, arrays: Mapping[str, Array]) -> Fragment:
        """`batch`, with the upload of `arrays` begun. `finish` gives their tensors."""
        return replace(batch, upload=self.start(arrays))

    def finish(self, batch: Fragment, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """All that `prefetch` uploaded for `batch`, and those of `arrays` that are new or changed."""
        sent, tensors = (batch.upload.arrays, batch.upload.tensors()) if batch.upload else ({}, {})
        return tensors | self.arrays({name: one for name, one in arrays.items() if sent.get(name) is not one})

    def start(self, arrays: Mapping[str, Array]) -> Upload:
        """Those that are tensors already, from an actor in this process, are used as they are."""
        given: Mapping[str, Array | Tensor] = arrays
        resident = {name: one.to(self._device) for name, one in given.items() if isinstance(one, Tensor)}
        sent = self._send({name: one for name, one in arrays.items() if name not in resident})
        return Upload(arrays, lambda: _in_order(sent.tensors() | resident, arrays)) if resident else sent

    def _send(self, arrays: Mapping[str, Array]) -> Upload:
        if self._device.type == "cpu" or not arrays:
            shared = {name: as_tensor(array) for name, array in arrays.items()}
            return Upload(arrays, lambda: shared)
        layout = ByteBlock(arrays)
        # Both do nothing without a stream. A new thread is on the first GPU, and would open a context there.
        with torch.cuda.device(self._device if self._stream else -1), torch.cuda.stream(self._stream):
            staged, targets = layout.staged(pinned=self._stream is not None)
            for name, target in targets.items():
                np.copyto(target, arrays[name])
            block = staged.to(self._device, non_blocking=self._stream is not None)
        copied = self._stream.record_event() if self._stream else None

        def tensors() -> dict[str, Tensor]:
            if copied:
                stream = torch.cuda.current_stream(self._device)
                stream.wait_event(copied)
                block.record_stream(stream)
            return layout.tensors(block)

        return Upload(arrays, tensors)


def _in_order(tensors: dict[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names}


def read_back(tensors: Mapping[str, Tensor]) -> Arrays:
    """Copies of tensors on one device, which cross to the host together. It waits for the device."""
    by_size = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each is aligned
    block = torch.cat([tensors[name].reshape(-1).view(torch.uint8) for name in by_size]).cpu()
    pieces = dict(zip(by_size, block.split([tensors[name].nbytes for name in by_size]), strict=True))
    return {name: pieces[name].view(one.dtype).view(one.shape).numpy() for name, one in tensors.items()}


def download(tensor: Tensor) -> Callable[[], Array]:
    """Begins to copy a tensor that nothing will change. The function waits for the array, in any thread."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy()
    stream = _copy_stream(tensor.device, "down")
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        pinned = tensor.to("cpu", non_blocking=True)
    tensor.record_stream(stream)
    copied = torch.cuda.Event(blocking=True)  # a thread that waits for it sleeps
    copied.record(stream)

    def wait() -> Array:
        copied.synchronize()
        return pinned.numpy()

    return wait


@functools.cache
def _copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """torch takes streams from a pool for each priority, so none of these is one that captures a graph."""
    return torch.cuda.Stream(device, priority=-1)


def as_tensor(array: Array) -> Tensor:
    """Shares the array's memory, unless that is strided, unaligned or read-only."""
    return torch.from_numpy(np.require(array, requirements=["C", "A", "W"]))


class ByteBlock:
    """The layout of several arrays in one block of bytes, which crosses to a device in one copy."""

    def __init__(self, arrays: Mapping[str, Array | ArraySpec]) -> None:
        self._parts: dict[str, tuple[slice, str, tuple[int, ...]]] = {}
        self.size = 0
        for name, one in arrays.items():
            self._parts[name] = slice(self.size, self.size + one.nbytes), np.dtype(one.dtype).name, one.shape
            self.size += -(-one.nbytes // _ALIGNMENT) * _ALIGNMENT

    def staged(self, pinned: bool) -> tuple[Tensor, Arrays]:
        """A new block on the host, and the arrays in it, to be filled."""
        block = torch.empty(self.size, dtype=torch.uint8, pin_memory=pinned)
        memory = block.numpy()
        return block, {
            name: memory[span].view(dtype).reshape(shape)
            for name, (span, dtype, shape) in self._parts.items()
        }

    def tensors(self, block: Tensor) -> dict[str, Tensor]:
        return {
            name: block[span].view(getattr(torch, dtype)).view(shape)
            for name, (span, dtype, shape) in self._parts.items()
        }
