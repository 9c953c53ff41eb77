"""`python -m benchmarks.arithmetic WORK`: steps per second, were a work only its large dense operations.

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
from torch.nn import functional

from benchmarks.works import RATE_WORKS, RateWork, ReplayWork
from distrl.compute.cpu.build import FLAGS, SOURCES
from distrl.core.machine import keep_freed_memory, usable_cores

_ROWS = 256  # of a PPO operation, so that it fits the cache
_NATURE_CNN = [(84, 4, 32, 8, 4), (20, 32, 64, 4, 2), (9, 64, 64, 3, 1)]  # side, channels, kernel, stride
_SECONDS = 2.5
_ENTRY = """
#include "product.hpp"
#include "run.cpp"
EXPORT void multiply(float* a, long a0, long a1, float* b, long b0, long b1,
                     float* c, long m, long k, long n) {
  distrl::strip({a, a0, a1}, {b, b0, b1}, {c, n}, m, k, n, 0, n);
}"""

Operation = Callable[[], object]
Binder = Callable[[Tensor, Tensor, Tensor], Operation]  # from a, b and c, what computes c = a @ b


def kernel() -> Binder:
    with tempfile.TemporaryDirectory() as directory:
        command = ["c++", *FLAGS, "-shared", f"-I{SOURCES}", "-xc++", "-", "-o", f"{directory}/k.so"]
        subprocess.run(command, input=_ENTRY, text=True, check=True)
        multiply = ctypes.CDLL(f"{directory}/k.so").multiply
    multiply.argtypes = [ctypes.c_long] * 10
    return lambda a, b, c: (
        lambda: multiply(
            a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride(), c.data_ptr(), *a.shape, b.shape[1]
        )
    )


def dense(rows: int, inputs: int, outputs: int, bind: Binder) -> list[Operation]:
    """A layer's products: forward, back to its inputs, and back to its weights."""
    x, weight, gradient = map(torch.randn, [(rows, inputs), (outputs, inputs), (rows, outputs)])
    return [bind(a, b, a @ b) for a, b in [(x, weight.T), (gradient, weight), (gradient.T, x)]]


def convolution(side: int, inputs: int, outputs: int, size: int, stride: int, inner: bool) -> list[Operation]:
    """Forward and backward. Only an `inner` layer passes a gradient on."""
    x = torch.randn(_ROWS, side, side, inputs).permute(0, 3, 1, 2)
    weight = torch.randn(outputs, inputs, size, size)
    forward = partial(functional.conv2d, x, weight, None, stride)
    layout = [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1
    backward = torch.ops.aten.convolution_backward
    return [forward, partial(backward, forward(), x, weight, None, *layout, [inner, True, False])]


def operations(work: RateWork | ReplayWork, bind: Binder) -> tuple[list[Operation], int]:
    """And the number of steps that they stand for."""
    if isinstance(work, ReplayWork):
        # Forward: both targets, the critic twice, the policy. Back to the inputs: the critic twice, the
        # policy. Back to the weights: the critic, the policy.
        forward, to_inputs, to_weights = dense(work.batch_size, work.hidden[0], work.hidden[1], bind)
        return [forward] * 5 + [to_inputs] * 3 + [to_weights] * 2, 1
    if work.is_atari:
        layers = [convolution(*shape, inner=index > 0) for index, shape in enumerate(_NATURE_CNN)]
        layers.append(dense(_ROWS, 7 * 7 * 64, 512, bind))
    else:
        layers = [dense(_ROWS, 64, 64, bind) for _ in ("policy", "critic")]
    # One forward pass to act or to value, and both passes in each epoch.
    return [one for passes in layers for one in (passes[0], *passes * work.epochs)], _ROWS


def rate(round_: list[Operation], steps: int) -> float:
    started, rounds = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS:
        for operation in round_:
            operation()
        rounds += 1
    return rounds * steps / seconds


def main(work: RateWork | ReplayWork) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    binders: list[Binder] = [kernel(), lambda a, b, c: partial(torch.mm, a, b, out=c)]
    print(usable_cores() * max(rate(*operations(work, bind)) for bind in binders))


if __name__ == "__main__":
    main(RATE_WORKS[sys.argv[1]])
