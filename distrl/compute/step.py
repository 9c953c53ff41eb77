"""Runs a function of tensors as one graph, in the fastest form that its device has ready."""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distrl.compute.cpu.step import CpuStep
from distrl.compute.cuda.step import CudaStep
from distrl.compute.torch_internals import NEWEST_TORCH, can_use_internals
from distrl.core.interfaces import CompileMode

log = logging.getLogger(__name__)


class EagerStep:
    form = "eager"

    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        self._function, self._state = function, tuple(state)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._function(*self._state, *inputs)

    def each(self, *inputs: Tensor) -> Tensor:
        return torch.stack([self(*row).clone() for row in zip(*inputs, strict=True)])

    def close(self) -> None:
        pass


_Step = CpuStep | CudaStep | EagerStep
_BY_DEVICE: dict[str, type[_Step]] = {"cpu": CpuStep, "cuda": CudaStep}


class CompiledStep:
    """`step(*inputs)` is `function(*state, *inputs)`, which may change `state` in place.

    Shapes must stay the same from call to call, and so must every Python value that the function
    reads: a number that changes belongs in a tensor. The first call runs eagerly. After it, `form` is

    traced      on a CPU, at once: the same kernels with no Python between them, equal bit for bit;
    native      on a CPU, once this machine's C++ kernels are built: fused loops and tuned products. The
                mode "auto" builds in the background, and the mode "native" waits;
    cuda-graph  on a GPU, from the second call: the same kernels in one launch;
    fused-cuda-graph  the same after `torch.compile`, which the mode "auto" calls once the step is what
                takes the time, the mode "native" at once, and "traced" never;
    eager       on other devices, on an untested torch, or when the function cannot be a graph.
    """

    def __init__(self, function: Callable[..., Tensor], state: Sequence[Tensor], mode: CompileMode) -> None:
        kind = EagerStep if mode == "eager" else _BY_DEVICE.get(state[0].device.type, EagerStep)
        if kind is not EagerStep and not can_use_internals():
            _warn_of_newer_torch()
            kind = EagerStep
        self._step = kind(function, state, mode)

    @property
    def form(self) -> str:
        return self._step.form

    @property
    def is_native(self) -> bool:
        """On a GPU, any CUDA graph counts as native."""
        return self.form not in ("eager", "traced")

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result may be overwritten by the next call."""
        return self._step(*inputs)

    def each(self, *inputs: Tensor) -> Tensor:
        """A call for each row of inputs [call, ...], with stacked results. A GPU launches many at once."""
        return self._step.each(*inputs)

    def close(self) -> None:
        self._step.close()


class RepeatedStep:
    """A `CompiledStep` for a function without arguments, which reads and changes tensors in place."""

    def __init__(self, function: Callable[[], None], device: torch.device, mode: CompileMode) -> None:
        def step(nothing: Tensor) -> Tensor:
            function()
            return nothing.clone()

        self._step = CompiledStep(step, [torch.zeros(1, device=device)], mode)

    def __call__(self) -> None:
        self._step()


@functools.cache
def _warn_of_newer_torch() -> None:
    log.warning(
        "Steps run eagerly, which is much slower, because distrl's compiled step has not been tested with "
        "torch %s. Install torch %d.%d, or a newer distrl.",
        torch.__version__,
        *NEWEST_TORCH,
    )
