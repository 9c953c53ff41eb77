"""The compiled step on a GPU: recorded, then replayed as a CUDA graph, and fused once that is worth it."""

import logging
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distrl.compute.cuda.graph import CudaGraph
from distrl.compute.cuda.recording import DeviceRecorder, fused
from distrl.compute.program import Unrecordable
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)

# Fusing holds up a run for tens of seconds. It pays only in one that lasts, and that waits for this step.
_FUSE_AFTER_SECONDS, _FUSE_AT_BUSY_SHARE = 15.0, 0.5
_CALLS_IN_A_GRAPH = 16


class CudaStep:
    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function, self._tensors = function, tuple(state)
        self._found: list[Tensor] = []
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
        worth_it = max(_FUSE_AFTER_SECONDS, _FUSE_AT_BUSY_SHARE * (time.monotonic() - self._first_call_at))
        if self._may_fuse and (self._mode == "native" or self._busy_seconds > worth_it):
            self._may_fuse = False
            return self._fuse(self._module, calls, inputs)
        if calls not in self._graphs:
            self._graphs[calls] = CudaGraph(self._bound(self._module), inputs, calls)
            self.form = "cuda-graph" if self.form == "eager" else self.form
            return self._graphs[calls].first_result
        self._busy_seconds += self._graphs[calls].seconds
        return self._graphs[calls](*inputs)

    def _record(self, inputs: Sequence[Tensor]) -> Tensor:
        recorder, given = DeviceRecorder(self._tensors[0].device), (*self._tensors, *inputs)
        result = recorder.run(self._function, given)
        self._first_call_at = time.monotonic()
        try:
            self._module, self._found = recorder.recording(result, given)
        except Unrecordable as obstacle:
            log.warning("The step runs eagerly, because %s.", obstacle)
        return result

    def _fuse(self, plain: Callable[..., Tensor], calls: int, inputs: Sequence[Tensor]) -> Tensor:
        from torch._dynamo.exc import TorchDynamoException  # slow to import

        log.info("Fusing the step with torch.compile, which may take a minute the first time.")
        module = fused(plain)
        try:
            graph = CudaGraph(self._bound(module), inputs, calls)
        except TorchDynamoException as error:
            log.warning("The step stays unfused: %s", str(error).strip().partition("\n")[0])
            return self._run(calls, inputs)
        self._module, self._graphs, self.form = module, {calls: graph}, "fused-cuda-graph"
        return graph.first_result

    def _bound(self, module: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.no_grad()(lambda *inputs: module(*self._tensors, *inputs, *self._found))
