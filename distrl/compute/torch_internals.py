"""Every use of torch's private or deprecated interfaces. docs/concepts/compiled-step.md has what each gains.

Call the rest of this module only if `can_use_internals()`. Otherwise take the plain path:

    intercepting, schema_of, ScriptGraph, ...   the step runs eagerly
    PackedWeight                                the layers keep their ordinary weights
    gloo_on_address                             gloo listens on the address's network interface

CONTRIBUTING.md says how to accept a newer torch.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

NEWEST_TORCH = 2, 14

_C: Any = torch._C
_onednn: Any = torch.ops.mkldnn


def can_use_internals() -> bool:
    major, minor, *_ = torch.__version__.split(".")
    return (int(major), int(minor)) <= NEWEST_TORCH


# Recording a step. torch.export and `make_fx` import Dynamo, which takes longer than a short run trains.


def intercepting(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Within it, `handler(operation, args, kwargs)` runs each ATen operation, also in a backward pass."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # true, the default, imports Dynamo

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(func, args, kwargs or {})

    return Interceptor()


def schema_of(operation: Any) -> Any:
    """Its name, its arguments with their types and defaults, and its results."""
    return operation._schema


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Autograd makes such tensors, which have no memory."""
    return tensor._is_zerotensor()


def extension_path() -> str:
    """torch's C++ extension. A search for a symbol in it also covers the OpenMP and BLAS that it loaded."""
    return str(_C.__file__)


def compile_error() -> type[Exception]:
    """What a function from `torch.compile` raises if it cannot be compiled."""
    from torch._dynamo.exc import TorchDynamoException  # slow to import

    return TorchDynamoException


# Replaying a step with no Python between its operations.


class ScriptGraph:
    """A graph for TorchScript's interpreter, built one operation at a time.

    `torch.jit.trace` cannot record the backward pass of a convolution or a normalisation.
    """

    # In the order of the C++ enum, whose number is what a graph holds.
    _FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d

    def __init__(self) -> None:
        self._graph = _C.Graph()

    def add_input(self) -> Any:
        return self._graph.addInput()

    def add_call(self, operation: Any, arguments: Sequence[Any], result_count: int) -> list[Any]:
        """`arguments` are all those of the schema: constants, and values that this graph returned."""
        schema = schema_of(operation)
        inputs = [
            self._value(one, formal.type) for one, formal in zip(arguments, schema.arguments, strict=True)
        ]
        outputs = self._add_node(schema.name, inputs, [result.type for result in schema.returns])
        if outputs and outputs[0].node().schema() == "(no schema)":  # or the first run would fail
            raise RuntimeError(f"TorchScript has no {schema}")
        if outputs and isinstance(outputs[0].type(), _C.ListType):
            return self._add_node("prim::ListUnpack", outputs, [_C.TensorType.get()] * result_count)
        return outputs

    def as_function(self, output: Any) -> Callable[..., Tensor]:
        self._graph.registerOutput(output)
        _C._jit_pass_constant_propagation_immutable_types(self._graph)  # so lists of sizes are built once
        function = _C._create_function_from_graph("step", self._graph)

        def run(*tensors: Tensor) -> Tensor:
            # TorchScript's optimiser takes seconds to warm up, and would reorder the arithmetic.
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                result: Tensor = function(*tensors)
            return result

        return run

    def _value(self, value: Any, expected: Any) -> Any:
        if isinstance(value, _C.Value):
            return value
        if isinstance(expected, _C.OptionalType):
            expected = expected.getElementType()
        if isinstance(value, list):
            items = [self._value(item, expected.getElementType()) for item in value]
            return self._add_node("prim::ListConstruct", items, [expected])[0]
        if isinstance(expected, _C.FloatType) and value is not None:
            value = float(value)
        if isinstance(expected, _C.NumberType) and isinstance(value, bool):  # no number to TorchScript
            flag = self._graph.insertConstant(torch.tensor(value))
            return self._add_node("aten::item", [flag], [expected])[0]
        if isinstance(value, torch.memory_format):
            value = self._FORMATS.index(value)
        return self._graph.insertConstant(value)

    def _add_node(self, kind: str, inputs: list[Any], output_types: list[Any]) -> list[Any]:
        node = self._graph.insertNode(self._graph.create(kind, inputs, len(output_types)))
        return [output.setType(type_) for output, type_ in zip(node.outputs(), output_types, strict=True)]


# Acting on a CPU.


class PackedWeight(nn.Parameter):
    """Keeps a copy in the layout that oneDNN computes from, which torch would make again in each call.

    For the dense layer of `nature_cnn` and an actor's batch, that takes longer than the product does.
    """

    packed: Tensor | None = None  # set it to None when the weight changes

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with _C.DisableTorchFunctionSubclass():
            product = None if kwargs else _PRODUCTS.get((func, len(args)))
            return product(*args) if product else func(*args, **kwargs or {})


def _linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Any:
    if weight.packed is None:
        weight.packed = _onednn._reorder_linear_weight(weight, len(x))
    return _onednn._linear_pointwise(x, weight.packed, bias, "none", [], "")


def _convolution(x: Tensor, weight: PackedWeight, bias: Tensor | None, stride: Any, padding: Any) -> Any:
    geometry = padding, stride, (1, 1), 1
    if weight.packed is None:
        weight.packed = _onednn._reorder_convolution_weight(weight, *geometry, x.shape)
    return _onednn._convolution_pointwise(x, weight.packed, bias, *geometry, "none", [], "")


_PRODUCTS: dict[tuple[Any, int], Callable[..., Any]] = {  # by function and number of arguments
    (functional.linear, 3): _linear,
    (functional.conv2d, 5): _convolution,
}


# Several learners. The public constructor takes no address, only GLOO_SOCKET_IFNAME.


def gloo_on_address(store: Any, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=address)], 2, timeout
    return gloo(store, rank, size, options)
