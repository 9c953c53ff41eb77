"""The narrow perceptron and Adam's update, and their C++ kernels at both vector widths, against torch."""

import itertools

import numpy as np
import pytest
import torch
from kernels import each_build, native
from torch.nn import functional

from distrl.compute.cpu.products import has_wide_vectors
from distrl.compute.device import computing_on
from distrl.compute.fusions import Perceptron, adam_update, is_narrow


def activation_named(name):
    return torch.tanh if name == "tanh" else getattr(functional, name)


def random_case(rng):
    hidden = rng.choice([16, 32, 48, 64, 112, 128], rng.integers(1, 5))
    sizes = [rng.choice([1, 3, 17, 512]), *hidden, rng.choice([1, 2, 7, 16, 33, 128])]
    activation, rows = rng.choice(["tanh", "relu", "elu"]), rng.choice([1, 2, 7, 63, 64, 65, 200])
    assert is_narrow(sizes, activation)

    def drawn(*shape, scale=1.0):
        return torch.tensor(scale * rng.normal(size=shape), dtype=torch.float32)

    layers = [(drawn(outs, ins, scale=ins**-0.5), drawn(outs)) for ins, outs in itertools.pairwise(sizes)]
    parameters = [one.requires_grad_() for layer in layers for one in layer]
    x = drawn(rows, sizes[0], scale=rng.choice([1, 20]))
    return sizes, str(activation), x, parameters, drawn(rows, sizes[-1])


def by_autograd(activation, x, parameters, gradient):
    for index in range(0, len(parameters), 2):
        x = functional.linear(activation_named(activation)(x) if index else x, *parameters[index : index + 2])
    return x, *torch.autograd.grad(x, parameters, gradient)


def test_the_plain_form_equals_autograd_bit_for_bit():
    rng = np.random.default_rng(0)
    for _ in range(30):
        _, activation, x, parameters, gradient = random_case(rng)
        output = Perceptron.apply(x, activation, activation_named(activation), *parameters)
        own = output, *torch.autograd.grad(output, parameters, gradient)
        expected = by_autograd(activation, x, parameters, gradient)
        # torch takes ELU's slope from its input, and we take it from its output.
        torch.testing.assert_close(own, expected, rtol=0, atol=2e-4 * (activation == "elu"))


@each_build
def test_the_kernel_equals_autograd_for_any_shape_and_thread_count(kernels):
    rng = np.random.default_rng(0)
    for _ in range(60):
        _, activation, x, parameters, gradient = random_case(rng)

        def both(x, gradient, *parameters, name=activation):
            output = Perceptron.apply(x, name, activation_named(name), *parameters)
            return torch.cat(
                [one.ravel() for one in (output, *torch.autograd.grad(output, parameters, gradient))]
            )

        program = native(kernels, both, x, gradient, *parameters)
        assert ("perceptron_backward" in [one.kernel for one in program.instructions]) == has_wide_vectors()
        with computing_on("cpu", int(rng.integers(1, 4))):
            result = program()
        output, *gradients = (one.ravel() for one in by_autograd(activation, x, parameters, gradient))
        for own, expected in ((result[: len(output)], output), (result[len(output) :], torch.cat(gradients))):
            torch.testing.assert_close(own, expected, rtol=0, atol=3e-5 * expected.abs().max().item())


@each_build
@pytest.mark.parametrize("size", [1, 16, 37, 40_003])
def test_adams_kernel_equals_the_plain_form_and_leaves_the_neighbours_alone(kernels, size):
    def update(state, gradient, scales):
        adam_update(*state[:, 1:-1], gradient, scales, (0.1, 0.001, 0.01))
        return state

    generator = torch.Generator().manual_seed(0)
    state, gradient = torch.rand(3, size + 2, generator=generator), torch.randn(size, generator=generator)
    program = native(kernels, update, state, gradient, scales := torch.tensor([0.5, 0.2]))
    assert [one.kernel for one in program.instructions] == ["adam"]
    for threads in (1, 3):
        expected = update(state.clone(), gradient, scales)
        with computing_on("cpu", threads):
            torch.testing.assert_close(program(), expected)


def test_a_product_before_adams_update_uses_the_old_weights(kernels):
    def function(x, weights):
        total = torch.addmm(x[0], x, weights.view(16, 16))
        adam_update(weights, *torch.ones(3, 256), torch.ones(2), (0.1, 0.1, 0.0))
        return total.relu()

    x, weights = torch.ones(4, 16), torch.full((256,), 4.0)
    program = native(kernels, function, x, weights)
    expected = function(x, weights.clone())
    assert torch.equal(program(), expected)
