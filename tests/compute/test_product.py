"""The C++ kernels by themselves, at both vector widths, whichever this processor has."""

import numpy as np
import pytest
from kernels import compiled

from distrl.compute.cpu.product import kernel_source

ENTRY = """
extern "C" void dense(float* a, float* b, float* c, long* n) {
  distrl::product({a, n[0], n[1]}, {b, n[2], n[3]}, c, n[4], n[5], n[6], n[7]);
}
extern "C" void sparse(float* a, float* b, float* c, long* n) {
  distrl::sparse::product({a, n[0], n[1]}, {b, n[2], n[3]}, c, n[4], n[5], n[6], n[7]);
}
extern "C" int pays(float* a, float*, float*, long* n) {
  return distrl::sparse::pays({a, n[0], n[1]}, n[4], n[5], n[6]);
}"""
SIZES = [*range(1, 18), 31, 32, 33, 64, 100, 256, 257, 516]


@pytest.fixture(params=[8, 16])
def kernels(request, needs_compiler):
    return compiled(kernel_source() + ENTRY, request.param, "-march=native")


def call(kernel, a, b, c, threads=1):
    numbers = np.array([*np.array(a.strides + b.strides) // 4, *a.shape, b.shape[1], threads])
    return kernel(a.ctypes, b.ctypes, c.ctypes, numbers.ctypes)


def random_matrix(rng, rows, columns, filled=1.0):
    """By rows, by columns, with gaps, or one row repeated. Small whole numbers make every sum exact."""
    values = rng.integers(-4, 5, (2 * rows, 2 * columns)).astype(np.float32)
    values *= rng.random(values.shape) < filled
    plain = values[:rows, :columns]
    layouts = plain, plain.copy(), plain.copy("F"), values[::2, ::2], np.broadcast_to(plain[0], plain.shape)
    return layouts[rng.integers(len(layouts))]


def test_products_of_any_shape_layout_and_share_of_zeros_equal_numpys(kernels):
    rng = np.random.default_rng(0)
    for kernel, widths in [(kernels.dense, SIZES), (kernels.sparse, [5, 64, 128, 129, 256, 300])] * 250:
        (rows, terms), columns = rng.choice(SIZES, 2), rng.choice(widths)
        a = random_matrix(rng, rows, terms, rng.choice([0, 0.02, 0.4, 1]))
        b, c = random_matrix(rng, terms, columns), np.full((rows + 1, columns), np.nan, np.float32)
        call(kernel, a, b, c, rng.integers(1, 4))
        np.testing.assert_array_equal(c[:-1], a @ b)
        assert np.isnan(c[-1]).all()


def test_zeros_are_skipped_only_where_they_are_many_and_a_nan_is_not_one(kernels):
    rng, b, c = np.random.default_rng(0), np.ones((128, 128), np.float32), np.zeros((32, 128), np.float32)
    for order in "CF":
        many, few = ((rng.random((32, 128)) < share).astype(np.float32, order) for share in (0.2, 0.8))
        assert call(kernels.pays, many, b, c)
        assert not call(kernels.pays, few, b, c)
        many[3, 127] = np.nan
        call(kernels.sparse, many, b, c)
        np.testing.assert_array_equal(c, many @ b)
