"""Matrix products, and a narrow perceptron's two passes, for the kernels in multiply.cpp and perceptron.cpp.

torch leaves products to Intel's MKL, which skips no zeros. On AMD it also keeps to AVX2, and shares small
products badly among threads.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from distrl.compute.cpu.instructions import Call, Word
from distrl.compute.cpu.schedule import Schedule
from distrl.compute.cpu.views import FLOAT, Term, Unsupported, View
from distrl.compute.perceptron import BACKWARD, FORWARD
from distrl.core.processor import is_amd

SGEMM = "sgemm_"
_LARGEST_SIDE = 1024  # of the weights. The kernel has no blocking for the outer caches
_MOST_IN_BATCH = 32


def has_wide_vectors() -> bool:
    """The kernels are laid out for their registers."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _beats_blas() -> bool:
    return is_amd() and has_wide_vectors()


def _mm(schedule: Schedule, outs: list[View], a: View, b: View) -> None:
    """[row, term] @ [term, column]"""
    (out,), (rows, terms), columns = outs, a.shape, b.shape[1]
    if a.dtype != FLOAT or not out.is_contiguous or sorted([rows, terms, columns])[1] > _LARGEST_SIDE:
        raise Unsupported
    if terms == 1:  # as a formula, it joins the loop that takes it through an activation
        schedule.assign(out, a * b)
        return
    words: list[Word] = [
        out,
        a,
        *a.strides,
        b,
        *b.strides,
        rows,
        terms,
        columns,
        0 if _beats_blas() else SGEMM,
    ]
    schedule.append(Call("multiply", words, [a, b], [out]))


def _addmm(schedule: Schedule, outs: list[View], bias: Term, a: View, b: View, beta: Any, alpha: Any) -> None:
    if beta != 1 or alpha != 1:
        raise Unsupported
    _mm(schedule, [product := View.new(outs[0].shape)], a, b)
    schedule.assign(outs[0], product + bias)


def _bmm(schedule: Schedule, outs: list[View], a: View, b: View) -> None:
    if a.shape[0] > _MOST_IN_BATCH:
        raise Unsupported
    for index in range(a.shape[0]):
        _mm(schedule, [outs[0].selected(0, index)], a.selected(0, index), b.selected(0, index))


def _pass(
    schedule: Schedule,
    kernel: str,
    activation: str,
    parameters: list[View],
    inputs: list[View],
    outs: Sequence[Sequence[View]],
    gradient: View | None,
) -> None:
    """See `Network` in perceptron.cpp. `inputs` and `outs` have an item for each layer."""
    reads = [schedule.stored(one, one.shape) for one in (*inputs, *parameters, *filter(None, [gradient]))]
    count, writes = len(inputs), [out for layer in outs for out in layer]
    words: list[Word] = [inputs[0].shape[0], count - 1, activation == "relu", reads[-1]]
    for index, layer in enumerate(outs):
        weight, bias = reads[count + 2 * index : count + 2 * index + 2]
        words += [*reversed(weight.shape), weight, bias, reads[index], layer[0], layer[-1]]
    schedule.append(Call(kernel, words, reads, writes))


def _forward(schedule: Schedule, outs: list[View], x: View, parameters: list[View], activation: str) -> None:
    _pass(schedule, "perceptron", activation, parameters, [x, *outs[:-1]], [[out] for out in outs], None)


def _backward(
    schedule: Schedule, outs: list[View], g: View, inputs: list[View], parameters: list[View], activation: str
) -> None:
    pairs = list(zip(outs[::2], outs[1::2], strict=True))
    _pass(schedule, "perceptron_backward", activation, parameters, inputs, pairs, g)


RULES: dict[str, Callable[..., None]] = {
    "aten.mm.default": _mm,
    "aten.addmm.default": _addmm,
    "aten.bmm.default": _bmm,
    **({FORWARD: _forward, BACKWARD: _backward} if has_wide_vectors() else {}),
}
