"""The compiled step on a CPU: native if the kernels are built, and traced until then."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from distrl.compute.cpu.build import KernelBuild, kernel_build
from distrl.compute.cpu.native import Kernels, NativeProgram
from distrl.compute.program import OpRecorder, Program, Unrecordable, decode, in_schema_order, operation_named
from distrl.compute.torch_internals import ScriptGraph
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)


class CpuStep:
    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self.form = "eager"
        self._function = function
        self._state = tuple(state)
        self._mode = mode
        self._build: KernelBuild | None = None  # while it is awaited
        self._native: NativeProgram | None = None
        self._run: Callable[..., Tensor] = self._record

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result may be overwritten by the next call."""
        if self._build and self._build.is_finished():
            self._use_native(self._build)
        return self._run(*inputs)

    def each(self, *inputs: Tensor) -> Tensor:
        """A call for each row of inputs [call, ...], with stacked results."""
        if not self._native or not all(map(_suits_numpy, (*inputs, self._native.result))):
            return torch.stack([self(*row).clone() for row in zip(*inputs, strict=True)])
        # NumPy copies a row with much less overhead than torch.
        pairs = [(fixed.numpy(), given.numpy()) for fixed, given in zip(self._inputs, inputs, strict=True)]
        result = self._native.result.numpy()
        results = np.empty((len(inputs[0]), *result.shape), result.dtype)
        for call in range(len(results)):
            for fixed, given in pairs:
                fixed[...] = given[call]
            self._native()
            results[call] = result
        return torch.from_numpy(results)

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
        except Unrecordable as problem:
            self._stay_eager(str(problem))
            return result
        if self._mode != "traced" and self._program.is_plain:
            self._build = build = kernel_build()
            if build.is_finished(wait=self._mode == "native"):
                self._use_native(build)
        if self.form != "native":
            self._use_traced(self._program)
        return result

    def _stay_eager(self, reason: str) -> None:
        log.warning("One step cannot be compiled and runs eagerly, because %s.", reason)
        self._run = lambda *inputs: self._function(*self._state, *inputs)

    def _use_traced(self, program: Program) -> None:
        try:
            graph = _traced(program)
        except (AttributeError, RuntimeError, TypeError) as error:  # TorchScript lacks some operations
            self._stay_eager(f"this version of torch cannot trace it ({type(error).__name__})")
        else:
            self._use(lambda: graph(*self._tensors), "traced")

    def _use_native(self, build: KernelBuild) -> None:
        self._build = None
        if not build.has_succeeded():
            return
        try:
            kernels = Kernels(build.library)
        except OSError:
            build.report_unloadable()
        else:
            self._native = NativeProgram(self._program, self._tensors, kernels)
            self._use(self._native, "native")

    def _use(self, program: Callable[[], Tensor], form: str) -> None:
        def run(*inputs: Tensor) -> Tensor:
            for fixed, given in zip(self._inputs, inputs, strict=True):
                fixed.copy_(given)
            return program()

        self._run, self.form = run, form


def _suits_numpy(tensor: Tensor) -> bool:
    return tensor.dtype != torch.bfloat16 and not tensor.requires_grad


def _traced(program: Program) -> Callable[..., Tensor]:
    """The eager kernels, with no Python between them."""
    graph = ScriptGraph()
    slots: dict[int | None, object] = {slot: graph.add_input() for slot in program.inputs}
    for name, args, kwargs, results in program.operations:
        operation = operation_named(name)
        arguments = decode(in_schema_order(operation, args, kwargs), slots)
        slots.update(zip(results, graph.add_call(operation, arguments, len(results)), strict=False))
    return graph.as_function(slots[program.output])
