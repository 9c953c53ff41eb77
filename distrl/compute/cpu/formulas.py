"""ATen's element-wise operations as formulas of the steps in loop.cpp.

Each function gets all arguments of its operation's schema, in order. A name without an overload stands for
the overloads in `_COMMON_OVERLOADS`, and for the operation in place.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from distrl.compute.cpu.views import (
    BOOL,
    INT64,
    Operand,
    TensorView,
    Term,
    Unsupported,
    apply,
    are_integers,
    cast,
    compare,
    in_floats,
    in_integers,
    where,
)

_COMMON_OVERLOADS = ("default", "Tensor", "Scalar", "self")

exp, expm1, log, sqrt, sigmoid = (
    partial(in_floats, step) for step in ("exp", "expm1", "log", "sqrt", "sigmoid")
)
maximum, minimum = partial(apply, "maximum"), partial(apply, "minimum")


def formula_for(name: str) -> Callable[..., Operand] | None:
    namespace, packet, overload = name.split(".")
    packet = packet.removesuffix("_")
    if namespace != "aten":
        return None
    return _FORMULAS.get(packet if overload in _COMMON_OVERLOADS else f"{packet}.{overload}")


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _clamp(x: Operand, low: Operand | None, high: Operand | None) -> Operand:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _power(x: Operand, exponent: Operand) -> Term:
    if not isinstance(x, Term):
        raise Unsupported
    match exponent:
        case 1:
            return x
        case 2 | 3:
            return x * _power(x, exponent - 1)
        case 0.5:
            return sqrt(x)
        case -0.5 | -1 | -2:
            return 1 / _power(x, -exponent)
    raise Unsupported


def _log1p(x: Term) -> Term:
    """The last factor corrects for the rounding of 1 + x."""
    whole = x + 1.0
    is_plain = compare("equal", whole, 1.0) + compare("equal", whole, math.inf)
    return where(is_plain, x, log(whole) * (x / (whole - 1.0)))


def _floor_divide(x: Term, divisor: Operand, rounding: str = "floor") -> Term:
    if not (isinstance(divisor, int) and divisor > 0 and x.dtype == INT64 and rounding == "floor"):
        raise Unsupported
    return in_integers("floor_divide", x, divisor)


def _logical(step: str, a: Operand, b: Operand) -> Term:
    return compare(step, cast(a, BOOL), cast(b, BOOL))


def _bitwise(step: str, a: Term, b: Operand) -> Term:
    if are_integers(a, b):
        raise Unsupported
    return _logical(step, a, b)


def _elu(x: Term, alpha: float, scale: float, input_scale: float) -> Operand:
    return where(x > 0, _scaled(x, scale), _scaled(expm1(_scaled(x, input_scale)), alpha * scale))


def _elu_backward(g: Term, alpha: float, scale: float, inner: float, is_result: bool, x: Term) -> Operand:
    below = x + alpha * scale if is_result else _scaled(exp(_scaled(x, inner)), alpha * scale)
    return g * where(x <= 0, _scaled(below, inner), float(scale))


def _silu_backward(g: Term, x: Term) -> Operand:
    gate = sigmoid(x)
    return g * gate * (x * (1 - gate) + 1)


def _softplus(x: Term, beta: float, threshold: float) -> Operand:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, x, _scaled(_log1p(exp(scaled)), 1 / beta))


def _softplus_backward(g: Term, x: Term, beta: float, threshold: float) -> Operand:
    scaled = _scaled(x, beta)
    return where(scaled > threshold, g, g * sigmoid(scaled))


def _range(*arguments: Any) -> TensorView:
    *numbers, dtype, _, _, _ = arguments
    return TensorView.of(torch.arange(*numbers, dtype=dtype))


_FORMULAS: dict[str, Callable[..., Operand]] = {
    "add": lambda a, b, alpha: apply("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha: apply("subtract", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha: apply("subtract", b, _scaled(a, alpha)),
    "mul": partial(apply, "multiply"),
    "div": partial(in_floats, "divide"),
    "div.Tensor_mode": _floor_divide,
    "floor_divide": _floor_divide,
    "remainder": lambda x, divisor: x - _floor_divide(x, divisor) * divisor,
    "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
    "lerp": partial(in_floats, "lerp"),
    "neg": lambda x: -x,
    "abs": lambda x: maximum(x, -x) if are_integers(x) else in_floats("abs", x),
    **dict.fromkeys(["sgn", "sign"], lambda x: (x > 0) - (x < 0)),
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _power,
    "pow.Tensor_Scalar": _power,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": _log1p,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, cast(value, x.dtype), x),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": partial(compare, "equal"),
    "ne": partial(compare, "unequal"),
    "isnan": lambda x: compare("unequal", x, x),
    "logical_not": lambda x: compare("equal", x, 0),
    "logical_and": partial(_logical, "minimum"),
    "logical_or": partial(_logical, "maximum"),
    "bitwise_not": lambda x: _bitwise("equal", x, False),
    "bitwise_and": partial(_bitwise, "minimum"),
    "bitwise_or": partial(_bitwise, "maximum"),
    "relu": lambda x: maximum(x, 0) if are_integers(x) else in_floats("relu", x),
    "threshold_backward": partial(in_floats, "threshold_backward"),
    "tanh": partial(in_floats, "tanh"),
    "tanh_backward": partial(in_floats, "tanh_backward"),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    # The result's own type, shape and strides say the rest.
    **dict.fromkeys(["clone", "_to_copy", "scalar_tensor"], lambda x, *_: x),
    **dict.fromkeys(["copy", "fill", "full", "full_like"], lambda _, x, *__: x),
    "new_full": lambda _, __, x, *___: x,
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], lambda *_: 0),
    **dict.fromkeys(["empty.memory_format", "empty_like", "new_empty"], lambda *_: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_: 1),
    **dict.fromkeys(["arange", "arange.start", "arange.start_step"], _range),
}
