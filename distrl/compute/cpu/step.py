"""The compiled step on a CPU: native if the kernels are built, and traced until then."""

import logging
from collections.abc import Callable, Sequence

from torch import Tensor

from distrl.compute.cpu.build import KernelBuild, kernel_build
from distrl.compute.cpu.native import Kernels, NativeProgram
from distrl.compute.cpu.traced import traced
from distrl.compute.program import OpRecorder, Program, Unrecordable
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)


class CpuStep:
    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function = function
        self._state = tuple(state)
        self._mode = mode
        self._build: KernelBuild | None = None  # while it is awaited
        self._run: Callable[..., Tensor] = self._record

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result may be overwritten by the next call."""
        if self._build and self._build.is_over():
            self._adopt_native(self._build)
        return self._run(*inputs)

    def close(self) -> None:
        if self._build:
            self._build.cancel()
            self._build = None

    def _record(self, *inputs: Tensor) -> Tensor:
        # A program works on fixed memory, so it gets copies of the inputs.
        self._inputs = [tensor.detach().clone() for tensor in inputs]
        recorder = OpRecorder()
        result = recorder.run(self._function, (*self._state, *self._inputs))
        self._tensors = [tensor.detach() for tensor in recorder.inputs]
        try:
            self._program = recorder.program(result)
        except Unrecordable as obstacle:
            self._stay_eager(str(obstacle))
            return result
        if self._mode != "traced" and self._program.is_plain:
            self._build = build = kernel_build()
            if build.is_over(waits=self._mode == "native"):
                self._adopt_native(build)
        if self.form != "native":
            self._adopt_traced(self._program)
        return result

    def _stay_eager(self, reason: str) -> None:
        log.warning("The update runs eagerly, because %s.", reason)
        self._run = lambda *inputs: self._function(*self._state, *inputs)

    def _adopt_traced(self, program: Program) -> None:
        try:
            graph = traced(program)
        except (AttributeError, RuntimeError, TypeError) as error:  # `traced` relies on torch's internals
            self._stay_eager(f"this version of torch cannot trace it ({type(error).__name__})")
        else:
            self._adopt(lambda: graph(*self._tensors), "traced")

    def _adopt_native(self, build: KernelBuild) -> None:
        self._build = None
        if not build.has_succeeded():
            return
        try:
            kernels = Kernels(build.library)
        except OSError:
            build.reject()
        else:
            self._adopt(NativeProgram(self._program, self._tensors, kernels), "native")

    def _adopt(self, program: Callable[[], Tensor], form: str) -> None:
        def run(*inputs: Tensor) -> Tensor:
            for fixed, given in zip(self._inputs, inputs, strict=True):
                fixed.copy_(given)
            return program()

        self._run, self.form = run, form
