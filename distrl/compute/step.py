"""Runs a function of tensors as one graph, in the fastest form that is ready."""

import logging
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distrl.compute.cuda import CudaGraph
from distrl.compute.native import NativeBuild
from distrl.compute.program import Recorder, Unrecordable
from distrl.compute.traced import traced
from distrl.core.cores import usable_cores
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)

# A run that spends less than this in its steps would be over before a build could pay for itself.
BUILD_AFTER_SECONDS = 5.0


class CompiledStep:
    """`step(*inputs)` is `function(*state, *inputs)`, which may change `state` in place.

    Shapes must stay the same from call to call, and so must every Python value that the function
    reads: a number that changes belongs in a tensor. The first call runs eagerly. After it, `form` is

    traced      on a CPU, at once: the same kernels with no Python between them, equal bit for bit;
    native      on a CPU, once found in the cache or built: fused C++ kernels. The mode "auto" builds in
                the background, and the mode "native" waits;
    cuda-graph  on a GPU;
    eager       elsewhere, or when the function cannot be a graph.
    """

    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function = function
        self._state = tuple(state)
        self._mode = mode
        self._build: NativeBuild | None = None
        self._seconds = 0.0
        self._has_lent_thread = False
        self._run: Callable[..., Tensor] = self._run_eagerly
        if mode != "eager":
            self._run = {"cpu": self._record, "cuda": self._capture}.get(state[0].device.type, self._run)

    @property
    def is_native(self) -> bool:
        """On a GPU, a graph counts as that."""
        return self.form in ("native", "cuda-graph")

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result may be overwritten by the next call."""
        if self._build is None:
            return self._run(*inputs)
        started = time.perf_counter()
        result = self._run(*inputs)
        self._seconds += time.perf_counter() - started
        if self._seconds > BUILD_AFTER_SECONDS:
            self._build.start()
            self._leave_a_core()
            self._adopt_native(self._build)
        return result

    def close(self) -> None:
        if self._build is not None:
            self._build.cancel()
            self._build = None
        if self._has_lent_thread:
            torch.set_num_threads(torch.get_num_threads() + 1)
            self._has_lent_thread = False

    def _leave_a_core(self) -> None:
        """The build uses only idle time, and threads that wait for each other leave none."""
        if (threads := torch.get_num_threads()) >= max(usable_cores(), 2) and not self._has_lent_thread:
            torch.set_num_threads(threads - 1)
            self._has_lent_thread = True

    def _run_eagerly(self, *inputs: Tensor) -> Tensor:
        return self._function(*self._state, *inputs)

    def _capture(self, *inputs: Tensor) -> Tensor:
        graph = CudaGraph(self._run_eagerly, inputs)
        try:
            graph.capture()
            self._run, self.form = graph, "cuda-graph"
        except RuntimeError as error:
            self._stay_eager(f"its CUDA graph could not be captured ({str(error).splitlines()[0]})")
        return graph.first_result

    def _record(self, *inputs: Tensor) -> Tensor:
        recorder = Recorder()
        result = recorder.run(self._function, (*self._state, *inputs))
        try:
            program = recorder.program(result)
            graph = traced(program)
        except Unrecordable as obstacle:
            self._stay_eager(str(obstacle))
            return result
        except (AttributeError, RuntimeError, TypeError) as error:  # `traced` relies on torch's internals
            self._stay_eager(f"this version of torch cannot trace it ({type(error).__name__})")
            return result
        self._captured = tuple(
            tensor.detach() for tensor in recorder.inputs[len(self._state) + len(inputs) :]
        )
        self._adopt(graph, "traced")
        if self._mode != "traced":
            self._build = build = NativeBuild(program)
            if self._mode == "native":
                build.finish()
            self._adopt_native(build)
        return result

    def _stay_eager(self, reason: str) -> None:
        log.warning("The update runs eagerly, because %s.", reason)
        self._run = self._run_eagerly

    def _adopt(self, graph: Callable[..., Tensor], form: str) -> None:
        self._run = lambda *inputs: graph(*self._state, *inputs, *self._captured)
        self.form = form

    def _adopt_native(self, build: NativeBuild) -> None:
        if graph := build.result():
            self._adopt(graph, "native")
        if graph or build.failed:
            self.close()
