"""The narrow perceptron, and its C++ kernel by itself at both vector widths, against autograd."""

import ctypes
import itertools

import numpy as np
import pytest
import torch
from kernels import compiled
from torch.nn import functional

from distrl.compute.cpu import product
from distrl.compute.cpu.perceptron_kernel import kernel_source
from distrl.compute.perceptron import Perceptron, is_narrow

ENTRY = """
using namespace distrl::perceptron;
extern "C" void both(long* n, float** parameters, float** values, float* gradient, float* result) {
  Network net{{}, n[0] - 1, n[1] > 0};
  for (long l = 0; l < n[0]; l++)
    net.layers[l] = {n[4 + l], n[5 + l], parameters[2 * l], parameters[2 * l + 1]};
  forward(net, values[0], n[2], values + 1, n[3]);
  backward(net, values, gradient, n[2], result, n[3]);
}"""


def random_case(rng):
    hidden = rng.choice([16, 32, 48, 64, 112, 128], rng.integers(1, 5))
    sizes = [rng.choice([1, 3, 17, 512]), *hidden, rng.choice([1, 2, 7, 16, 33, 128])]
    activation, rows = rng.choice(["tanh", "relu"]), rng.choice([1, 2, 7, 63, 64, 65, 200])
    assert is_narrow(sizes, activation)

    def drawn(*shape, scale=1.0):
        return torch.tensor(scale * rng.normal(size=shape), dtype=torch.float32)

    layers = [(drawn(outs, ins, scale=ins**-0.5), drawn(outs)) for ins, outs in itertools.pairwise(sizes)]
    parameters = [one.requires_grad_() for layer in layers for one in layer]
    x = drawn(rows, sizes[0], scale=rng.choice([1, 20]))
    return sizes, str(activation), x, parameters, drawn(rows, sizes[-1])


def by_autograd(activation, x, parameters, gradient):
    for index in range(0, len(parameters), 2):
        x = functional.linear(getattr(torch, activation)(x) if index else x, *parameters[index : index + 2])
    return x, *torch.autograd.grad(x, parameters, gradient)


def test_the_plain_form_equals_autograd_bit_for_bit():
    rng = np.random.default_rng(0)
    for _ in range(30):
        _, activation, x, parameters, gradient = random_case(rng)
        output = Perceptron.apply(x, activation, getattr(torch, activation), *parameters)
        own = output, *torch.autograd.grad(output, parameters, gradient)
        torch.testing.assert_close(own, by_autograd(activation, x, parameters, gradient), rtol=0, atol=0)


@pytest.mark.parametrize("lanes", [8, 16])
def test_the_kernel_equals_autograd_for_any_shape_and_thread_count(lanes, needs_compiler):
    source, rng = product.kernel_source() + kernel_source() + ENTRY, np.random.default_rng(0)
    both = compiled(source, lanes).both
    for _ in range(100):
        sizes, activation, x, parameters, gradient = random_case(rng)
        values = [x, *(torch.full((len(x) + 1, size), torch.nan) for size in sizes[1:])]
        result = torch.full((sum(map(torch.numel, parameters)) + 1,), torch.nan)
        numbers = np.array([len(sizes) - 1, activation == "relu", len(x), rng.integers(1, 4), *sizes])
        lists = [np.array([one.data_ptr() for one in tensors]) for tensors in (parameters, values)]
        pointers = [ctypes.c_void_p(one.data_ptr()) for one in (gradient, result)]
        both(numbers.ctypes, *(one.ctypes for one in lists), *pointers)
        output, *gradients = by_autograd(activation, x, parameters, gradient)
        for own, expected in ((values[-1], output), (result, torch.cat([g.ravel() for g in gradients]))):
            torch.testing.assert_close(own[:-1], expected, rtol=0, atol=3e-5 * expected.abs().max().item())
        assert all(one[-1].isnan().all() for one in (*values[1:], result))
