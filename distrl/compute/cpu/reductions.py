"""ATen's reductions, and the operations built on them, for the kernels in reduce.cpp and normalize.cpp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from distrl.compute.cpu.formulas import exp, log, sqrt
from distrl.compute.cpu.instructions import Call, Word
from distrl.compute.cpu.schedule import LoopFusion
from distrl.compute.cpu.views import FLOAT, TensorView, Term, Unsupported, ViewList


def _reduced(
    schedule: LoopFusion, kind: str, x: Term, like: TensorView, axes: Sequence[int] | None
) -> TensorView:
    """`x` has the shape of `like`. The result keeps the reduced axes, which are all if none is named."""
    rank = len(like.shape)
    reduced_axes = {axis % rank for axis in axes} if axes and rank else set(range(rank))
    if x.dtype != FLOAT:
        raise Unsupported
    order = like.memory_order()
    positions = [position for position, axis in enumerate(order) if axis in reduced_axes]
    if positions and positions[-1] - positions[0] >= len(positions):  # the kernel reduces one run of axes
        order.sort(key=reduced_axes.__contains__)
        positions = list(range(len(order) - len(positions), len(order)))
    if not (isinstance(x, TensorView) and x.along(order).is_contiguous):
        schedule.assign(copy := _dense(like.shape, order), x)
        x = copy
    if not positions and kind != "squares":
        return x
    out = _dense([1 if axis in reduced_axes else length for axis, length in enumerate(like.shape)], order)
    outer = math.prod(like.shape[axis] for axis in order[: positions[0] if positions else 0])
    sizes = outer, like.size // out.size, out.size // outer
    schedule.append(Call(f"reduce_{kind}", [out, x, *sizes], [x], [out]))
    return out


def _dense(shape: Sequence[int], order: Sequence[int]) -> TensorView:
    """A new view whose axes lie in memory in this order."""
    ordered = TensorView.new([shape[axis] for axis in order])
    strides = dict(zip(order, ordered.strides, strict=True))
    return replace(ordered, shape=tuple(shape), strides=tuple(strides.get(n, 0) for n in range(len(shape))))


def _shaped_like(out: TensorView, reduced: TensorView) -> TensorView:
    """`reduced` in the shape of `out`, which may or may not keep the reduced axes."""
    strides = iter(reduced.along(sorted(reduced.memory_order())).strides)
    return replace(reduced, shape=out.shape, strides=tuple(0 if n == 1 else next(strides) for n in out.shape))


def _total(kind: str, is_mean: bool, schedule: LoopFusion, outs: ViewList, x: TensorView, *rest: Any) -> None:
    (out,), axes = outs, rest[0] if len(rest) > 1 else None
    if out.dtype != FLOAT:
        raise Unsupported
    total = _shaped_like(out, _reduced(schedule, kind, x, x, axes))
    schedule.assign(out, total / (x.size // out.size) if is_mean else total)


def _norm(
    schedule: LoopFusion, outs: ViewList, x: TensorView, order: float, axes: list[int] | None, *_: Any
) -> None:
    if order != 2:
        raise Unsupported
    schedule.assign(outs[0], sqrt(_shaped_like(outs[0], _reduced(schedule, "squares", x, x, axes))))


def _softmax(is_log: bool, schedule: LoopFusion, outs: ViewList, x: TensorView, axis: int, _: bool) -> None:
    shifted = x - _reduced(schedule, "maximum", x, x, [axis])
    powers = schedule.stored(exp(shifted), x.shape)
    total = _reduced(schedule, "sum", powers, powers, [axis])
    schedule.assign(outs[0], shifted - schedule.stored(log(total), total.shape) if is_log else powers / total)


def _softmax_backward(
    schedule: LoopFusion, outs: ViewList, g: TensorView, y: TensorView, axis: int, _: Any
) -> None:
    schedule.assign(outs[0], y * (g - _reduced(schedule, "sum", g * y, y, [axis])))


def _log_softmax_backward(
    schedule: LoopFusion, outs: ViewList, g: TensorView, y: TensorView, axis: int, _: Any
) -> None:
    schedule.assign(outs[0], g - exp(y) * _reduced(schedule, "sum", g, g, [axis]))


def _rows(
    schedule: LoopFusion, x: TensorView, shape: list[int], out: TensorView, weight: TensorView | None
) -> tuple[list[Word], TensorView, TensorView]:
    """The rows and columns to normalise, and the input and the weight, contiguous."""
    if x.dtype != FLOAT or not out.is_contiguous:
        raise Unsupported
    columns = math.prod(shape)
    return [x.size // columns, columns], schedule.stored(x, x.shape), schedule.stored(weight or 1.0, shape)


def _layer_norm(
    schedule: LoopFusion,
    outs: ViewList,
    x: TensorView,
    shape: list[int],
    weight: Any,
    bias: Any,
    epsilon: float,
) -> None:
    out, mean, scale = outs
    sizes, x, weight = _rows(schedule, x, shape, out, weight)
    reads = [schedule.stored(float(epsilon), ()), x, weight, schedule.stored(bias or 0.0, shape)]
    schedule.append(Call("layer_norm", [*sizes, *reads, mean, scale, out], reads, outs))


def _layer_norm_backward(
    schedule: LoopFusion,
    outs: list[Any],
    g: TensorView,
    x: TensorView,
    shape: list[int],
    mean: TensorView,
    scale: TensorView,
    *rest: Any,
) -> None:
    to_x, *others = (
        out or TensorView.new(one) for out, one in zip(outs, (x.shape, shape, shape), strict=True)
    )
    sizes, x, weight = _rows(schedule, x, shape, to_x, rest[0])
    g = schedule.stored(g, g.shape)
    words = [*sizes, 0, x, weight, 0, mean, scale, to_x, g, *others]
    schedule.append(Call("layer_norm_backward", words, [g, x, weight, mean, scale], [to_x, *others]))


RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(["aten.sum.default", "aten.sum.dim_IntList"], partial(_total, "sum", False)),
    **dict.fromkeys(["aten.mean.default", "aten.mean.dim"], partial(_total, "sum", True)),
    **dict.fromkeys(["aten.max.default", "aten.amax.default"], partial(_total, "maximum", False)),
    "aten.linalg_vector_norm.default": _norm,
    "aten._softmax.default": partial(_softmax, False),
    "aten._log_softmax.default": partial(_softmax, True),
    "aten._softmax_backward_data.default": _softmax_backward,
    "aten._log_softmax_backward_data.default": _log_softmax_backward,
    "aten.native_layer_norm.default": _layer_norm,
    "aten.native_layer_norm_backward.default": _layer_norm_backward,
}
