"""Forms of common operations that Inductor can fuse into their neighbours.

Left as they are, its tanh is slower than eager torch's, and each narrow product is a BLAS call with a
pass over memory on either side.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distrl.compute.adam import ROOT
from distrl.compute.cpu.product import has_wide_vectors
from distrl.compute.cpu.product import product as own_product
from distrl.core.processor import is_amd

_NARROW = 8
_WIDE = 64  # the least side of a product in which skipping zeros can pay

# tanh(x) = x P(x^2) / Q(x^2) to 4e-7: a least-squares fit on [0, 9], beyond which float32 has tanh = 1.
TANH_LIMIT = 9.0
TANH_P = (
    0.9999999832114249,
    0.13392368710903696,
    3.509058014433849e-3,
    2.083067831316179e-5,
    1.366161438e-8,
)
TANH_Q = (1.0, 0.4672568734611763, 2.592823134610594e-2, 3.307660584732442e-4, 7.902210029646692e-7)


def tanh(x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return x.tanh()
    x = x.clamp(-TANH_LIMIT, TANH_LIMIT)
    square = x * x
    return x * _polynomial(TANH_P, square) / _polynomial(TANH_Q, square)


def sigmoid_in_place(x: Tensor) -> Tensor:
    """How tanh is recorded on AMD processors."""
    return x.copy_(0.5 * tanh(0.5 * x) + 0.5)


def mm(a: Tensor, b: Tensor) -> Tensor:
    """[row, term] @ [term, column], contiguous as the recorded views of it expect."""
    (rows, terms), columns = a.shape, b.shape[1]
    if terms <= _NARROW and b.is_contiguous():  # the backward pass through a narrow last layer
        product = sum((a[:, k, None] * b[k] for k in range(1, terms)), a[:, 0, None] * b[0])
    elif columns <= 2 and a.is_contiguous():
        product = (a[:, None, :] * b.t().contiguous()).sum(-1)
    elif rows == 1 and b.is_contiguous():
        product = (a.t() * b).sum(0, keepdim=True)
    elif is_amd() or (has_wide_vectors() and min(terms, columns) >= _WIDE):
        product = own_product(a, b)
    elif columns <= _NARROW < rows:
        product = torch.mm(b.t(), a.t()).t()  # BLAS is several times quicker with few rows than few columns
    else:
        product = torch.mm(a, b)
    return product.contiguous()


def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Apart from the product, the bias joins the activation's loop."""
    return beta * bias + alpha * mm(a, b)


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        value = value * x + coefficient
    return value


REWRITES: dict[str, Callable[..., Any]] = {
    "aten.tanh.default": tanh,
    "aten.sigmoid_.default": sigmoid_in_place,
    ROOT: lambda x: [x.sqrt()],
    "aten.mm.default": mm,
    "aten.addmm.default": addmm,
}
