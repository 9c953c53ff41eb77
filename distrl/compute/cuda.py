"""The compiled step on a GPU: a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distrl.core.interfaces import CompileMode


class CudaGraph:
    """Calls `function` once for real, giving `first_result`; after `capture`, later calls replay it."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self._function = function
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        # Libraries set themselves up on first use, which must happen outside the capture, on its stream.
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self.first_result = function(*self._inputs)
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self) -> None:
        with torch.cuda.graph(self._graph, stream=self._stream):  # notes the kernels; runs none
            self._result = self._function(*self._inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._graph.replay()
        return self._result


class CudaStep:
    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function = lambda *inputs: function(*state, *inputs)
        self._graph: CudaGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self._graph:
            return self._graph(*inputs)
        self._graph = CudaGraph(self._function, inputs)
        self._graph.capture()
        self.form = "cuda-graph"
        return self._graph.first_result

    def close(self) -> None:
        self._graph = None
