"""Matrix products, and a narrow perceptron's two passes, for the kernels in multiply.cpp and perceptron.cpp.

torch leaves products to Intel's MKL, which skips no zeros. On AMD it also keeps to AVX2, and shares small
products badly among threads.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from distrl.compute.cpu.instructions import Call, Word
from distrl.compute.cpu.schedule import LoopFusion
from distrl.compute.cpu.views import FLOAT, TensorView, Term, Unsupported, ViewList
from distrl.compute.fusions import ACTIVATION_GRADIENTS, ADAM, BACKWARD, FORWARD
from distrl.compute.program import Operation, Program, decode, instances_in, operation_named
from distrl.compute.torch_internals import schema_of
from distrl.core.machine import is_amd

SGEMM = "sgemm_"
_WITH_RELU = "product_with_relu"
_PRODUCT_BEFORE = {
    "aten.relu.default": "aten.addmm.default",
    "aten.threshold_backward.default": "aten.mm.default",
}
_LINE = 16  # as in vectors.hpp
_MAX_SIDE = 1024  # of the weights. The kernel has no blocking for the outer caches
_MAX_BATCH = 32


def has_wide_vectors() -> bool:
    """The kernels are laid out for their registers."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _beats_blas() -> bool:
    return is_amd() and has_wide_vectors()


def _fits_kernel(out: TensorView, a: TensorView) -> bool:
    return a.dtype == FLOAT and out.is_contiguous and sorted([*out.shape, a.shape[1]])[1] <= _MAX_SIDE


def _mm(
    schedule: LoopFusion,
    outs: ViewList,
    a: TensorView,
    b: TensorView,
    bias: TensorView | None = None,
    gate: TensorView | None = None,
) -> None:
    """[row, term] @ [term, column]. See `Product` in multiply.cpp."""
    (out,), (rows, terms), columns = outs, a.shape, b.shape[1]
    if not _fits_kernel(out, a):
        raise Unsupported
    if terms == 1 and not (bias or gate):  # as a formula, it joins the loop that follows
        schedule.assign(out, a * b)
        return
    words: list[Word] = [out, a, *a.strides, b, *b.strides, rows, terms, columns]
    words += [0 if _beats_blas() else SGEMM, bias or 0, gate or 0]
    schedule.append(Call("multiply", words, [a, b, *filter(None, [bias, gate])], [out]))


def with_relus_fused(program: Program, views: Mapping[int | None, TensorView]) -> list[Operation]:
    """A product that only a ReLU reads, forward or back, moves down to that ReLU and becomes one with it."""
    operations = dict(enumerate(program.operations))
    read = [decode([args, *kwargs.values()], views) for _, args, kwargs, _ in program.operations]
    reads = Counter(view.buffer for view in instances_in([read, views[program.output]], TensorView))
    movable: dict[tuple[str, int | None], int] = {}  # a product's index, by its name and result
    for index, (name, args, kwargs, results) in enumerate(program.operations):
        if name == ADAM or ("." in name and schema_of(operation_named(name)).is_mutable):
            movable.clear()
        elif name in _PRODUCT_BEFORE.values() and not kwargs:
            movable[name, results[0]] = index
        elif name in _PRODUCT_BEFORE and (key := (_PRODUCT_BEFORE[name], args[0]["slot"])) in movable:
            *bias, a, b = operations[movable[key]][1]
            gate, threshold = args[1:] or (None, 0)
            fused = [a, b, *(bias or [None]), gate]
            only_a_relu_reads = threshold == 0 and reads[views[key[1]].buffer] == 1
            if only_a_relu_reads and _can_fuse_relu(views[results[0]], *decode(fused, views)):
                del operations[movable[key]]
                operations[index] = _WITH_RELU, fused, {}, results
    return list(operations.values())


def _can_fuse_relu(
    out: TensorView, a: TensorView, b: TensorView, bias: TensorView | None, gate: TensorView | None
) -> bool:
    (extra,), shape = filter(None, [bias, gate]), out.shape[1:] if bias else out.shape
    is_alike = extra.shape == shape and extra.is_contiguous and extra.dtype == a.dtype
    is_whole = out.shape == (a.shape[0], b.shape[1]) and min(a.size, b.size) > 0 and b.shape[1] % _LINE == 0
    return is_alike and is_whole and _fits_kernel(out, a)


def _addmm(
    schedule: LoopFusion, outs: ViewList, bias: Term, a: TensorView, b: TensorView, beta: Any, alpha: Any
) -> None:
    if beta != 1 or alpha != 1:
        raise Unsupported
    _mm(schedule, [product := TensorView.new(outs[0].shape)], a, b)
    schedule.assign(outs[0], product + bias)


def _bmm(schedule: LoopFusion, outs: ViewList, a: TensorView, b: TensorView) -> None:
    if a.shape[0] > _MAX_BATCH:
        raise Unsupported
    for index in range(a.shape[0]):
        _mm(schedule, [outs[0].selected(0, index)], a.selected(0, index), b.selected(0, index))


def _add_pass(
    schedule: LoopFusion,
    kernel: str,
    activation: str,
    parameters: ViewList,
    inputs: ViewList,
    outs: Sequence[Sequence[TensorView]],
    gradient: TensorView | None,
) -> None:
    """See `Network` in perceptron.cpp. `inputs` and `outs` have an item for each layer."""
    reads = [schedule.stored(one, one.shape) for one in (*inputs, *parameters, *filter(None, [gradient]))]
    count, writes = len(inputs), [out for layer in outs for out in layer]
    words: list[Word] = [
        inputs[0].shape[0],
        count - 1,
        list(ACTIVATION_GRADIENTS).index(activation),
        reads[-1],
    ]
    for index, layer in enumerate(outs):
        weight, bias = reads[count + 2 * index : count + 2 * index + 2]
        words += [*reversed(weight.shape), weight, bias, reads[index], layer[0], layer[-1]]
    schedule.append(Call(kernel, words, reads, writes))


def _forward(
    schedule: LoopFusion, outs: ViewList, x: TensorView, parameters: ViewList, activation: str
) -> None:
    _add_pass(schedule, "perceptron", activation, parameters, [x, *outs[:-1]], [[out] for out in outs], None)


def _backward(
    schedule: LoopFusion,
    outs: ViewList,
    g: TensorView,
    inputs: ViewList,
    parameters: ViewList,
    activation: str,
) -> None:
    pairs = list(zip(outs[::2], outs[1::2], strict=True))
    _add_pass(schedule, "perceptron_backward", activation, parameters, inputs, pairs, g)


RULES: dict[str, Callable[..., None]] = {
    "aten.mm.default": _mm,
    _WITH_RELU: _mm,
    "aten.addmm.default": _addmm,
    "aten.bmm.default": _bmm,
    **({FORWARD: _forward, BACKWARD: _backward} if has_wide_vectors() else {}),
}
