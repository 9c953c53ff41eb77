"""The compiled step on a GPU: recorded, then replayed as a CUDA graph, and fused once that is worth it."""

import logging
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from distrl.compute.cuda.graph import CudaGraph
from distrl.compute.program import OpRecorder, Program, Unrecordable, decode, instances_in, operation_named
from distrl.compute.torch_internals import compile_error, schema_of
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)

# Fusing takes tens of seconds, so it is worthwhile only in a long run that spends its time in this step.
_FUSE_AFTER_SECONDS, _FUSE_AT_BUSY_SHARE = 15.0, 0.5
_CALLS_IN_A_GRAPH = 16


class CudaStep:
    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function, self._tensors = function, tuple(state)
        self._captured: list[Tensor] = []  # tensors that the step uses without being given them
        self._module: Callable[..., Tensor] | None = None
        self._first_call_at: float | None = None
        self._mode, self._may_fuse = mode, mode != "traced"
        self._busy_seconds = 0.0  # the device's, in replays
        self._graphs: dict[int, CudaGraph] = {}  # by their number of calls

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._run(1, [one[None] for one in inputs])[0]

    def each(self, *inputs: Tensor) -> Tensor:
        results, done = [], 0
        while left := len(inputs[0]) - done:
            calls = _CALLS_IN_A_GRAPH if self._module is not None and left >= _CALLS_IN_A_GRAPH else 1
            results.append(self._run(calls, [one[done : done + calls] for one in inputs]))
            done += calls
        return torch.cat(results)

    def close(self) -> None:
        self._graphs = {}

    def _run(self, calls: int, inputs: Sequence[Tensor]) -> Tensor:
        """inputs [call, ...] -> [call, ...]"""
        if self._first_call_at is None:
            return self._record([one[0].contiguous() for one in inputs]).clone()[None]
        if self._module is None:
            return self._function(*self._tensors, *(one[0] for one in inputs)).clone()[None]
        threshold = max(_FUSE_AFTER_SECONDS, _FUSE_AT_BUSY_SHARE * (time.monotonic() - self._first_call_at))
        if self._may_fuse and (self._mode == "native" or self._busy_seconds > threshold):
            self._may_fuse = False
            return self._fuse(self._module, calls, inputs)
        if calls not in self._graphs:
            self._graphs[calls] = CudaGraph(self._bound(self._module), inputs, calls)
            self.form = "cuda-graph" if self.form == "eager" else self.form
            return self._graphs[calls].first_result
        self._busy_seconds += self._graphs[calls].seconds
        return self._graphs[calls](*inputs)

    def _record(self, inputs: Sequence[Tensor]) -> Tensor:
        recorder, given = _DeviceRecorder(self._tensors[0].device), (*self._tensors, *inputs)
        result = recorder.run(self._function, given)
        self._first_call_at = time.monotonic()
        try:
            self._module = _as_module(recorder.program(result))
            self._captured = [one.detach() for one in recorder.inputs[len(given) :]]
        except Unrecordable as problem:
            log.warning("One step cannot be compiled and runs eagerly, because %s.", problem)
        return result

    def _fuse(self, plain: Callable[..., Tensor], calls: int, inputs: Sequence[Tensor]) -> Tensor:
        log.info("Fusing the step with torch.compile, which may take a minute the first time.")
        module = fused(plain)
        try:
            graph = CudaGraph(self._bound(module), inputs, calls)
        except compile_error() as error:
            log.warning("The step stays unfused: %s", str(error).strip().partition("\n")[0])
            return self._run(calls, inputs)
        self._module, self._graphs, self.form = module, {calls: graph}, "fused-cuda-graph"
        return graph.first_result

    def _bound(self, module: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.no_grad()(lambda *inputs: module(*self._tensors, *inputs, *self._captured))


class _DeviceRecorder(OpRecorder):
    """Also refuses work on the host, which a graph would not repeat. It finds that out before any capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super()._record(func, args, kwargs)
        if any(one.device != self._device for one in instances_in((args, result), Tensor)):
            self._problem = f"{func} uses a tensor on the host"
        is_put = func.__name__.startswith("index_put")  # CUDA counts a mask's entries on the host first
        if is_put and any(one.dtype in (torch.bool, torch.uint8) for one in instances_in(args[1], Tensor)):
            self._problem = f"{func} assigns through a mask, where torch.where would do"
        return result


def _as_module(program: Program) -> fx.GraphModule:
    """It needs neither autograd nor the Python that made the program, and frees each tensor after its use."""
    graph = fx.Graph()
    slots = {slot: graph.placeholder(f"input_{slot}") for slot in program.inputs}
    for name, args, kwargs, results in program.operations:
        operation, named = operation_named(name), {key: decode(one, slots) for key, one in kwargs.items()}
        node = graph.call_function(operation, tuple(decode(args, slots)), named)
        is_single = [str(one.type) for one in schema_of(operation).returns] == ["Tensor"]
        for index, slot in enumerate(results):
            if slot is not None:
                slots[slot] = node if is_single else graph.call_function(operator.getitem, (node, index))
    graph.output(slots[program.output])
    return fx.GraphModule(torch.nn.Module(), graph)


def fused(module: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Its first call compiles, and if that fails raises `compile_error()` before it changes anything."""
    return torch.compile(module, fullgraph=True, dynamic=False)
