"""Native matrix products against torch's. Small whole numbers make every sum exact."""

import numpy as np
import pytest
import torch
from kernels import each_build, left_to_torch, native

from benchmarks import arithmetic
from distrl.compute.cpu import products
from distrl.compute.device import computing_on

SIZES = [*range(1, 18), 31, 32, 33, 100, *[64, 128, 256] * 4, 257, 516]


def random_matrix(rng, rows, columns, filled=1.0):
    """By rows, by columns, with gaps, or one row repeated."""
    values = rng.integers(-4, 5, (2 * rows, 2 * columns)) * (rng.random((2 * rows, 2 * columns)) < filled)
    values = torch.tensor(values, dtype=torch.float32)
    plain = values[:rows, :columns]
    layouts = (
        plain,
        plain.contiguous(),
        plain.t().contiguous().t(),
        values[::2, ::2],
        plain[0].expand_as(plain),
    )
    return layouts[rng.integers(len(layouts))]


@each_build
@pytest.mark.parametrize("beats_blas", [True, False])
def test_products_of_any_shape_layout_and_share_of_zeros_equal_torchs(kernels, beats_blas, monkeypatch):
    monkeypatch.setattr(products, "_beats_blas", lambda: beats_blas)
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows, terms, columns = map(int, rng.choice(SIZES, 3))
        a, b = (
            random_matrix(rng, rows, terms, rng.choice([0, 0.02, 0.4, 1])),
            random_matrix(rng, terms, columns),
        )
        product = native(kernels, torch.mm, a, b)
        assert not left_to_torch(product)
        with computing_on("cpu", int(rng.integers(1, 4))):
            assert torch.equal(product(), a @ b), (a.shape, a.stride(), b.shape, b.stride())


@each_build
def test_zeros_are_skipped_only_where_they_are_many_and_a_nan_is_not_one(kernels):
    """A zero that is skipped hides an infinity on the other side."""
    rng, b = np.random.default_rng(0), torch.ones(128, 128)
    b[5] = torch.inf
    for order in "CF":
        many, few = (
            torch.from_numpy((rng.random((32, 128)) < share).astype(np.float32, order))
            for share in (0.2, 0.8)
        )
        many[:, 5] = few[:, 5] = 0
        many[3, 127] = torch.nan
        assert native(kernels, torch.mm, few, b)().isnan().all()
        expected = many.sum(1, keepdim=True).expand(32, 128)
        torch.testing.assert_close(native(kernels, torch.mm, many, b)(), expected, equal_nan=True)


def relu_forward(a, b, bias, _):
    return torch.addmm(bias, a, b).relu()


def relu_backward(a, b, _, gate):
    return torch.ops.aten.threshold_backward(a @ b, gate, 0)


@each_build
@pytest.mark.parametrize("beats_blas", [True, False])
@pytest.mark.parametrize("function", [relu_forward, relu_backward])
def test_a_product_and_its_relu_equal_torchs(kernels, function, beats_blas, monkeypatch):
    monkeypatch.setattr(products, "_beats_blas", lambda: beats_blas)
    rng, fused = np.random.default_rng(0), 0
    for _ in range(120):
        rows, terms, columns = map(int, rng.choice(SIZES, 3))
        a = random_matrix(rng, rows, terms, rng.choice([0.02, 0.4, 1]))
        b, bias = random_matrix(rng, terms, columns), random_matrix(rng, 1, columns)[0]
        gate = random_matrix(rng, rows, columns)
        bias[0] = gate[0, -1] = torch.nan
        program = native(kernels, function, a, b, bias, gate)
        fused += [one.kernel for one in program.instructions] == ["multiply"]
        with computing_on("cpu", int(rng.integers(1, 4))):
            torch.testing.assert_close(program(), function(a, b, bias, gate), rtol=0, atol=0, equal_nan=True)
    assert fused >= 5


def read_again(a, b, bias):
    total = torch.addmm(bias, a, b)
    return total.relu() + total.t()


def changed_between(a, b, bias):
    a = a.clone()
    total = torch.addmm(bias, a, b)
    a.neg_()
    return total.relu()


@each_build
@pytest.mark.parametrize(
    "function",
    [
        read_again,
        changed_between,
        lambda a, b, bias: torch.addmm(bias, a, b, alpha=2).relu(),
        lambda a, b, bias: torch.addmm(bias[:, None], a, b).relu(),
        lambda a, b, bias: torch.ops.aten.threshold_backward(a @ b, a, 1),
        lambda a, b, bias: torch.ops.aten.threshold_backward(a[:1] @ b, a, 0),
    ],
)
def test_a_product_stays_apart_from_a_relu_where_joining_them_would_be_wrong(kernels, function):
    rng = np.random.default_rng(0)
    a, b, bias = (random_matrix(rng, 32, 32).contiguous() for _ in range(3))
    assert torch.equal(native(kernels, function, a, b, bias[0])(), function(a, b, bias[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_layer_that_is_not_float32_never_reaches_the_kernel(kernels, dtype):
    rng = np.random.default_rng(0)
    a, b, bias = (random_matrix(rng, 32, 32).contiguous().to(dtype) for _ in range(3))
    program = native(kernels, torch.addmm, bias[0], a, b)
    assert "multiply" not in [getattr(one, "kernel", None) for one in program.instructions]
    assert torch.equal(program(), torch.addmm(bias[0], a, b))


def test_the_arithmetic_floor_times_a_true_product(needs_compiler):
    rng = np.random.default_rng(0)
    a, b, c = random_matrix(rng, 33, 100), random_matrix(rng, 100, 64), torch.empty(33, 64)
    arithmetic.kernel()(a, b, c)()
    assert torch.equal(c, a @ b)
