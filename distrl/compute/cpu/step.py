"""The compiled step on a CPU: traced at once, and native as soon as it is built."""

import logging
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distrl.compute.cpu.native import NativeBuild
from distrl.compute.cpu.traced import traced
from distrl.compute.program import Recorder, Unrecordable
from distrl.core.cores import usable_cores
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)

# A run that spends less than this in its steps would be over before a build could pay for itself.
BUILD_AFTER_SECONDS = 5.0


class CpuStep:
    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function = function
        self._state = tuple(state)
        self._mode = mode
        self._build: NativeBuild | None = None
        self._seconds = 0.0
        self._has_lent_thread = False
        self._run: Callable[..., Tensor] = self._record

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
