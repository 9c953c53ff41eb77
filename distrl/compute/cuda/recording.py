"""One real call of a step, as a module that a CUDA graph can hold and `torch.compile` can fuse."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from distrl.compute.program import OpRecorder, Program, Unrecordable, decode, operation_named


class Recording(NamedTuple):
    module: fx.GraphModule  # takes the step's tensors, and then `found`
    found: list[Tensor]  # that the step used without being given them


class DeviceRecorder(OpRecorder):
    """Also notes work on the host, which a graph would not repeat. It finds that out before any capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._host_operation = device, ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if any(isinstance(one, Tensor) and one.device != self._device for one in tree_leaves((args, result))):
            self._host_operation = str(func)
        return result

    def recording(self, result: Tensor, given: Sequence[Tensor]) -> Recording:
        if self._host_operation:
            raise Unrecordable(f"{self._host_operation} uses a tensor on the host")
        return Recording(as_module(self.program(result)), [one.detach() for one in self.inputs[len(given) :]])


def as_module(program: Program) -> fx.GraphModule:
    """It needs neither autograd nor the Python that made the program, and frees each tensor after its use."""
    graph = fx.Graph()
    slots = {slot: graph.placeholder(f"input_{slot}") for slot in program.inputs}
    for name, args, kwargs, results in program.operations:
        operation, named = operation_named(name), {key: decode(one, slots) for key, one in kwargs.items()}
        node = graph.call_function(operation, tuple(decode(args, slots)), named)
        is_single = [str(one.type) for one in operation._schema.returns] == ["Tensor"]
        for index, slot in enumerate(results):
            if slot is not None:
                slots[slot] = node if is_single else graph.call_function(operator.getitem, (node, index))
    graph.output(slots[program.output])
    return fx.GraphModule(torch.nn.Module(), graph)


def fused(module: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Its first call compiles, and if that fails raises `TorchDynamoException` before it changes anything."""
    return torch.compile(module, fullgraph=True, dynamic=False)
