"""A program as a graph for TorchScript's interpreter: the eager kernels, with no Python between them.

The graph is put together directly, because `torch.jit.trace` cannot note the backward pass of a
convolution or a normalisation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distrl.compute.program import Program, decode, in_schema_order, operation_named

_ir: Any = torch._C
# In the order of the C++ enum, whose number is what a graph holds.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


def traced(program: Program) -> Callable[..., Tensor]:
    graph = _ir.Graph()
    slots: dict[int | None, Any] = {slot: graph.addInput() for slot in program.inputs}
    for name, args, kwargs, results in program.operations:
        operation = operation_named(name)
        schema = operation._schema
        inputs = [
            _value(graph, decode(given, slots), argument.type)
            for given, argument in zip(
                in_schema_order(operation, args, kwargs), schema.arguments, strict=True
            )
        ]
        outputs = _add_node(graph, schema.name, inputs, [result.type for result in schema.returns])
        if outputs and isinstance(outputs[0].type(), _ir.ListType):
            outputs = _add_node(graph, "prim::ListUnpack", outputs, [_ir.TensorType.get()] * len(results))
        slots.update(zip(results, outputs, strict=False))
    graph.registerOutput(slots[program.output])
    _ir._jit_pass_constant_propagation_immutable_types(graph)  # so that lists of sizes are built once
    function = _ir._create_function_from_graph("step", graph)

    def run(*tensors: Tensor) -> Tensor:
        # TorchScript's optimiser takes seconds to warm up, and would reorder the arithmetic.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            result: Tensor = function(*tensors)
        return result

    return run


def _value(graph: Any, value: Any, expected: Any) -> Any:
    if isinstance(value, _ir.Value):
        return value
    if isinstance(expected, _ir.OptionalType):
        expected = expected.getElementType()
    if isinstance(value, list):
        items = [_value(graph, item, expected.getElementType()) for item in value]
        return _add_node(graph, "prim::ListConstruct", items, [expected])[0]
    if isinstance(expected, _ir.FloatType) and value is not None:
        value = float(value)
    if isinstance(value, torch.memory_format):
        value = _MEMORY_FORMATS.index(value)
    return graph.insertConstant(value)


def _add_node(graph: Any, kind: str, inputs: list[Any], output_types: list[Any]) -> list[Any]:
    node = graph.insertNode(graph.create(kind, inputs, len(output_types)))
    return [output.setType(type_) for output, type_ in zip(node.outputs(), output_types, strict=True)]
