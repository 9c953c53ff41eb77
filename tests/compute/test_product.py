"""The C++ kernel by itself, at both vector widths, whichever this processor has."""

import numpy as np
import pytest
from kernels import compiled

from distrl.compute.product import KERNEL

ENTRY = """
extern "C" void multiply(float* a, float* b, float* c, long* n) {
  distrl::product({a, n[0], n[1]}, {b, n[2], n[3]}, c, n[4], n[5], n[6], n[7]);
}"""


def random_matrix(rng, rows, columns):
    """By rows, by columns, with gaps, or one row repeated. Small whole numbers make every sum exact."""
    values = rng.integers(-4, 5, (2 * rows, 2 * columns)).astype(np.float32)
    plain = values[:rows, :columns]
    layouts = plain, plain.copy(), plain.copy("F"), values[::2, ::2], np.broadcast_to(plain[0], plain.shape)
    return layouts[rng.integers(len(layouts))]


@pytest.mark.parametrize("lanes", [8, 16])
def test_products_of_any_shape_and_layout_equal_numpys(lanes, needs_compiler):
    multiply, rng = compiled(KERNEL.read_text() + ENTRY, lanes).multiply, np.random.default_rng(0)
    for _ in range(300):
        rows, terms, columns = rng.choice([*range(1, 18), 31, 32, 33, 64, 100, 256, 257, 516], 3)
        a, b = random_matrix(rng, rows, terms), random_matrix(rng, terms, columns)
        c = np.full((rows + 1, columns), np.nan, np.float32)
        numbers = np.array([*np.array(a.strides + b.strides) // 4, rows, terms, columns, rng.integers(1, 4)])
        multiply(a.ctypes, b.ctypes, c.ctypes, numbers.ctypes)
        np.testing.assert_array_equal(c[:-1], a @ b)
        assert np.isnan(c[-1]).all()
