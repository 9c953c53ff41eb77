"""A CUDA graph, which launches the kernels of several calls of a function at once."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from distrl.core.errors import RunError


class CudaGraph:
    """For inputs [call, ...], `graph(*inputs)` is the stacked result of a call of `function` on each row.

    Making one runs the calls for real, which gives `first_result`.
    """

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], calls: int) -> None:
        self._inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        self.seconds = 0.0  # that the device took for the first replay
        device_stream, own_stream = torch.cuda.current_stream(), torch.cuda.Stream()

        def call_on_each_row() -> Tensor:
            return torch.stack(
                [function(*(one[row] for one in self._inputs)).clone() for row in range(calls)]
            )

        # Libraries set themselves up on first use, which must happen outside the capture, on its stream.
        own_stream.wait_stream(device_stream)
        with torch.cuda.stream(own_stream):
            self.first_result = call_on_each_row()
        device_stream.wait_stream(own_stream)
        self.first_result.record_stream(device_stream)
        try:
            # Other threads go on uploading and downloading meanwhile.
            capture = torch.cuda.graph(self._graph, stream=own_stream, capture_error_mode="thread_local")
            with _without_garbage_collection(), capture:
                self._result = call_on_each_row()  # records the kernels without running them
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # torch's current stream, allocator and generator may all be left in the middle of the capture.
            raise RunError(
                f"A CUDA graph could not be captured ({str(error).splitlines()[0]}), and this process cannot "
                "use the GPU after that. Run the same command with compile=eager to resume."
            ) from None

    def __call__(self, *inputs: Tensor) -> Tensor:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        if self.seconds:
            self._graph.replay()
        else:
            self.seconds = self._timed_replay()
        return self._result.clone()

    def _timed_replay(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an old graph in the middle of a capture would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
