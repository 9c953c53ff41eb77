"""Converts an `ExportedStep` to an ONNX model, with torch.export and torch's ONNX exporter."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator

import numpy as np
import onnx
import torch
from onnx import helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from distrl.export.branches import ValueReads, branch_refusal
from distrl.export.interface import Ports
from distrl.export.step import ExportedStep

OPSET = 18  # the oldest that the exporter writes

_BATCH = "batch"
_EXAMPLE_ROWS = 3  # torch.export takes a size of 1 to be fixed


def batched(step: ExportedStep) -> onnx.ModelProto:
    """Computes all rows at once."""
    model = _converted(step, _EXAMPLE_ROWS)
    _declare(model.graph, step.interface.inputs, step.interface.outputs, _BATCH)
    return model


def row_by_row(step: ExportedStep) -> onnx.ModelProto:
    """A loop over the rows, for code that fixes the batch size, as `len(tensor)` does."""
    model, inputs, outputs = _converted(step, 1), step.interface.inputs, step.interface.outputs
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


def root_cause(error: BaseException) -> BaseException:
    """torch and `blame` both wrap an error in others."""
    return root_cause(error.__cause__) if error.__cause__ else error


class _Watched(nn.Module):
    """`step`, run within `reads`."""

    def __init__(self, step: ExportedStep, reads: ValueReads) -> None:
        super().__init__()
        self.step, self._reads = step, reads

    def forward(self, inputs: list[Tensor]) -> object:
        with self._reads:
            return self.step(*inputs)


def _converted(step: ExportedStep, rows: int) -> onnx.ModelProto:
    inputs = step.example(rows)
    module = _Watched(step, ValueReads(inputs))
    shapes = [{0: torch.export.Dim.DYNAMIC if rows > 1 else None} for _ in inputs]
    with _silenced(), torch.no_grad():
        module(inputs)
        try:
            program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=False)
        except Exception as error:
            if isinstance(cause := root_cause(error), GuardOnDataDependentSymNode):  # a selection's length
                raise branch_refusal(traceback.extract_tb(cause.__traceback__)) from None
            raise
        converted = torch.onnx.export(
            program,
            input_names=list(step.interface.inputs),
            output_names=list(step.interface.outputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)  # each node has a stack trace, with the user's paths
    model: onnx.ModelProto = converted.model_proto
    model.ir_version = helper.find_min_ir_version_for(list(model.opset_import))  # for older runtimes
    return model


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The exporter warns, logs and prints about its own workings, which a user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _declare(graph: onnx.GraphProto, inputs: Ports, outputs: Ports, rows: int | str) -> None:
    """Replaces the shapes that torch wrote, in which the batch has a name of torch's own."""
    del graph.value_info[:]
    for declared, ports in ((graph.input, inputs), (graph.output, outputs)):
        del declared[:]
        for name, port in ports.items():
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            declared.append(helper.make_tensor_value_info(name, kind, [rows, *port.shape]))
