"""`python -m benchmarks.products WORK`: DDPG updates per second, were they only their large products.

It times one core with the faster of torch's BLAS and distrl's kernel, as if cores added up perfectly.
"""

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.works import RATE_WORKS, ReplayWork
from distrl.compute.product import KERNEL
from distrl.core.cores import usable_cores

# Between two hidden layers, each pass is one product. Forward: both targets, the critic twice, the policy.
# Backward, for the layer's input: the critic twice, the policy. For its weights: the critic, the policy.
_FORWARD, _TO_INPUTS, _TO_WEIGHTS = 5, 3, 2
_SECONDS = 2.5
_ENTRY = """
extern "C" void multiply(float* a, long a0, long a1, float* b, long b0, long b1,
                         float* c, long m, long k, long n) {
  distrl::product({a, a0, a1}, {b, b0, b1}, c, m, k, n, 1);
}"""

Binder = Callable[[Tensor, Tensor, Tensor], Callable[[], object]]  # from a, b and c, what computes c = a @ b


def kernel() -> Binder:
    with tempfile.TemporaryDirectory() as directory:
        command = ["c++", "-O1", "-march=native", "-shared", "-fPIC", "-xc++", "-", "-o", f"{directory}/k.so"]
        subprocess.run(command, input=KERNEL.read_text() + _ENTRY, text=True, check=True)
        multiply = ctypes.CDLL(f"{directory}/k.so").multiply
    multiply.argtypes = [ctypes.c_long] * 10
    return lambda a, b, c: partial(
        multiply, a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride(), c.data_ptr(), *a.shape, b.shape[1]
    )


def rate(work: ReplayWork, bind: Binder) -> float:
    narrow, wide = work.hidden
    shapes = (work.batch_size, narrow), (wide, narrow), (work.batch_size, wide)
    x, weight, gradient = map(torch.randn, shapes)
    pairs = [(x, weight.T)] * _FORWARD + [(gradient, weight)] * _TO_INPUTS + [(gradient.T, x)] * _TO_WEIGHTS
    operands = [(a, b, a @ b) for a, b in pairs]
    products = [bind(*three) for three in operands]
    started, updates = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS:
        for product in products:
            product()
        updates += 1
    return updates / seconds


def main(work: ReplayWork) -> None:
    torch.set_num_threads(1)
    binders: list[Binder] = [kernel(), lambda a, b, c: partial(torch.mm, a, b, out=c)]
    print(usable_cores() * max(rate(work, bind) for bind in binders))


if __name__ == "__main__":
    main(RATE_WORKS[sys.argv[1]])
