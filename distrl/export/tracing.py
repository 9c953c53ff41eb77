"""A step as an ONNX model.

It uses torch's TorchScript exporter, which starts at once and needs no further package.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
import onnx
import torch
from onnx import helper

from distrl.core.errors import InputError
from distrl.export.branches import watched
from distrl.export.interface import Ports
from distrl.export.step import ExportedStep

OPSET = 17

_BATCH = "batch"
_TRACED_ROWS = 3  # not 1, which would broadcast to any size and hide a batch size that the trace has fixed


def batched(step: ExportedStep) -> onnx.ModelProto:
    """Computes all rows at once."""
    model = _traced(step, _TRACED_ROWS)
    _declare(model.graph, step.interface.inputs, step.interface.outputs, _BATCH)
    return model


def row_by_row(step: ExportedStep) -> onnx.ModelProto:
    """A loop over the rows, for code that a trace fixes to one batch size, as `len(tensor)` does."""
    model, inputs, outputs = _traced(step, 1), step.interface.inputs, step.interface.outputs
    _declare(model.graph, inputs, outputs, 1)
    body = onnx.compose.add_prefix_graph(model.graph, "row/")
    rows_in, rows_out = ([f"rows/{name}" for name in ports] for ports in (inputs, outputs))
    nodes = [
        helper.make_node("Constant", [], ["axis"], value_ints=[1]),
        *(helper.make_node("Unsqueeze", [name, "axis"], [f"rows/{name}"]) for name in inputs),
        helper.make_node("Scan", rows_in, rows_out, body=body, num_scan_inputs=len(inputs)),
        *(helper.make_node("Squeeze", [f"rows/{name}", "axis"], [name]) for name in outputs),
    ]
    model.graph.CopyFrom(helper.make_graph(nodes, model.graph.name, [], []))
    _declare(model.graph, inputs, outputs, _BATCH)
    return model


def _traced(step: ExportedStep, rows: int) -> onnx.ModelProto:
    file, inputs, outputs = io.BytesIO(), list(step.interface.inputs), list(step.interface.outputs)
    # The tracer warns of each size that is read, as of a value. `watched` tells the two apart.
    with _without_fused_attention(), warnings.catch_warnings(action="ignore"), watched(step) as places:
        torch.onnx.export(
            step,
            tuple(step.example(rows).values()),
            file,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: _BATCH} for name in inputs} if rows > 1 else None,
            opset_version=OPSET,
            dynamo=False,
        )
    if places:
        raise InputError(
            f"Nothing was written: {' and '.join(dict.fromkeys(places))} takes a value that depends on the "
            "input out of a tensor, as `if` and `.item()` do, and the file would hold one outcome for all "
            "inputs. Use torch.where, and put a check that only raises under `if not "
            "torch.jit.is_tracing():`. The run needs no new training."
        )
    return onnx.load_from_string(file.getvalue())


@contextlib.contextmanager
def _without_fused_attention() -> Iterator[None]:
    """ONNX has no form for the kernels that torch's attention layers take when they do not train."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _declare(graph: onnx.GraphProto, inputs: Ports, outputs: Ports, rows: int | str) -> None:
    """torch leaves out an input that nothing reads, and does not know every output's shape."""
    for declared, ports in ((graph.input, inputs), (graph.output, outputs)):
        del declared[:]
        for name, port in ports.items():
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            declared.append(helper.make_tensor_value_info(name, kind, [rows, *port.shape]))
