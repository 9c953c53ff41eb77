"""A program as calls of the compiled kernels, on memory that is planned once."""

import contextlib
import ctypes
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distrl.compute.cpu.instructions import Call, Loop, TorchCall, Word
from distrl.compute.cpu.lowering import lowered
from distrl.compute.cpu.schedule import Instruction
from distrl.compute.cpu.views import Buffer, TensorView
from distrl.compute.program import Program
from distrl.compute.torch_internals import extension_path

_OPEN_MP = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"  # as in kernel.hpp


class Kernels:
    """The loaded library. A call of it releases the GIL."""

    def __init__(self, path: Path) -> None:
        self._libraries = own, _ = ctypes.CDLL(str(path)), ctypes.CDLL(extension_path())
        self.address = cache(self._find)
        self.run = own.run
        self.run.argtypes, self.run.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int], ctypes.c_bool
        (ctypes.c_void_p * len(_OPEN_MP)).in_dll(own, "open_mp")[:] = [self.address(one) for one in _OPEN_MP]

    def _find(self, symbol: str) -> int:
        """0 for a function that this build of torch lacks. The kernels then do without."""
        for library in self._libraries:
            with contextlib.suppress(AttributeError):
                return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
        return 0


class NativeProgram:
    """Each call runs `program` on `inputs`, and overwrites the result of the call before."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], kernels: Kernels) -> None:
        instructions, result = lowered(program, inputs)
        # These also keep alive the memory whose addresses the kernels get.
        self.instructions = _allocated(instructions, result.buffer)
        self.result = result.tensor()
        self._parts: list[Callable[[], None]] = []  # neighbouring kernel calls are one part
        for is_native, group in itertools.groupby(self.instructions, lambda one: isinstance(one, Call)):
            calls: list[Any] = list(group)
            self._parts += [_bound(calls, kernels)] if is_native else [one.bound() for one in calls]

    def __call__(self) -> Tensor:
        for part in self._parts:
            part()
        return self.result


def _allocated(instructions: list[Instruction], result: Buffer) -> list[Call | TorchCall]:
    """Gives each temporary buffer the memory of its size that was freed last, as that is likely cached."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, instruction in enumerate(instructions):
        for view in instruction.views():
            first.setdefault(view.buffer, index)
            last[view.buffer] = index
    last[result] = len(instructions)
    temporary = {buffer for buffer in first if buffer.storage is None}
    in_memory = {
        buffer
        for buffer, index in first.items()
        if buffer not in temporary or last[buffer] > index or not isinstance(instructions[index], Loop)
    }
    calls = [one.as_call(in_memory) if isinstance(one, Loop) else one for one in instructions]
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
    for index, call in enumerate(calls):
        own = [one for one in dict.fromkeys(view.buffer for view in call.views()) if one in temporary]
        starting, ending = ([one for one in own if at[one] == index] for at in (first, last))
        loop = instructions[index]
        reused = loop.reusable_buffers(ending, starting) if isinstance(loop, Loop) else {}
        for buffer in starting:
            if buffer in reused:
                buffer.storage = reused[buffer].storage
            else:
                buffer.storage = (free[buffer.size] or [torch.UntypedStorage(buffer.size)]).pop()
        for buffer in ending:
            if buffer.storage is not None and buffer not in reused.values():
                free[buffer.size].append(buffer.storage)
    return calls


def _bound(calls: Iterable[Call], kernels: Kernels) -> Callable[[], None]:
    def number(word: Word) -> int:
        if isinstance(word, TensorView):
            return word.address()
        return kernels.address(word) if isinstance(word, str) else word

    words = array("q")
    for call in calls:
        words.extend(map(number, [call.kernel, len(call.arguments), *call.arguments]))

    def run() -> None:
        start, count = words.buffer_info()
        if not kernels.run(start, start + count * words.itemsize, torch.get_num_threads()):
            raise IndexError("index out of range in the compiled step; compile=eager shows where")

    return run
