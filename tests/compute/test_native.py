"""The native form against eager torch: function by function, and on random programs."""

import random

import pytest
import torch
from kernels import each_build, left_to_torch, native
from torch import nn
from torch.nn import functional

from distrl.compute.cpu.instructions import Call
from distrl.compute.device import computing_on
from distrl.compute.optimizer import FlatOptimizer
from distrl.compute.step import CompiledStep

EDGES = torch.tensor([0, 1e-40, 1e-20, 1e-7, 1, 88.7, 89, 1e8, 3e38, torch.inf, torch.nan])
FUNCTIONS = [
    *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.sqrt, torch.rsqrt),
    *(torch.abs, torch.sgn, torch.relu, torch.neg, torch.isnan, functional.elu, functional.softplus),
    *(
        lambda x: x.clamp(-1, 2),
        lambda x: x.clamp(max=0.5),
        lambda x: x.maximum(x.flip(0).clone()),
        torch.max,
    ),
]


@each_build
def test_functions_are_right_to_float32_precision_and_keep_nan_and_infinity(kernels):
    x = torch.cat([torch.linspace(-87, 88, 20_001), torch.logspace(-30, 30, 5000), EDGES])
    x = torch.cat([x, -x, torch.linspace(-1, 1, 5001)])
    for function in FUNCTIONS:
        program, expected = native(kernels, function, x), function(x.double())
        assert set(left_to_torch(program)) <= {"aten.flip.default"}
        result = program()
        torch.testing.assert_close(result, expected.to(result.dtype), rtol=1e-6, atol=2e-38, equal_nan=True)


def any_axis(rng, x):
    return rng.randrange(-x.ndim, x.ndim) if x.ndim else 0


def any_view(rng, x):
    if not x.ndim:
        return x[None]
    axis = any_axis(rng, x)
    start = rng.randrange(x.shape[axis])
    return rng.choice(
        [
            x.permute(rng.sample(range(x.ndim), x.ndim)),
            x.narrow(axis, start, rng.randint(1, x.shape[axis] - start)),
            x.select(axis, start),
            x[..., ::2],
            x.unsqueeze(axis),
            x.flatten(),
        ]
    )


def whole(x):
    return (x * 4).clamp(-99, 99).long()


def indices(x, y, axis):
    return whole(y) % x.shape[axis]


def gradient(function, x, y):
    """Of a function's result, weighted."""
    x = x.detach().clone().requires_grad_()
    return torch.autograd.grad((function(x) * y.mean().add(1).detach()).square().sum(), x)[0]


# x and y are floats of one shape. The first lists keep to quarters, so that comparisons come out alike.
EXACT = [
    lambda rng, x, y: x + y,
    lambda rng, x, y: torch.sub(x, y, alpha=2).clamp(-9, 9),
    lambda rng, x, y: 1 - x.abs(),
    lambda rng, x, y: torch.where((x > y) | ~(y <= 1), x, y.relu()),
    lambda rng, x, y: x.masked_fill((x == y).logical_or(x < 0) & (y != 0), 2),
    lambda rng, x, y: x.minimum(y) * (x >= y),
    lambda rng, x, y: (whole(x) * 3 - whole(y) // 2 + (y > 0)).maximum(whole(y)).abs() % 7 / 4,
    lambda rng, x, y: torch.where(whole(x) < whole(y), whole(x), 1).bool().float(),
    lambda rng, x, y: x.abs().clamp(max=200).to(torch.uint8).float(),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: torch.cat([x.flatten(), (y + 1).flatten(), x.flatten()]),
    lambda rng, x, y: x.add_(y.clone()).clamp_(-9, 9),
    lambda rng, x, y: x.copy_(y.neg()),
    lambda rng, x, y: any_view(rng, x).fill_(1),
    lambda rng, x, y: any_view(rng, x).mul_(-1),
    *[lambda rng, x, y: any_view(rng, x)] * 4,
    lambda rng, x, y: x.sum(any_axis(rng, x), keepdim=rng.random() < 0.5).clamp(-9, 9),
    lambda rng, x, y: x.sum(rng.sample(range(x.ndim), min(x.ndim, 2))).clamp(-9, 9),
    lambda rng, x, y: x - y.amax(any_axis(rng, x), keepdim=True),
    lambda rng, x, y: torch.stack([x, y], any_axis(rng, x)),
    lambda rng, x, y: torch.cat([x[None], (y > 0)[None]], any_axis(rng, x[None])),
    lambda rng, x, y: x[None].index_select(a := any_axis(rng, x[None]), indices(x[None], y, a).flatten()[:9]),
    lambda rng, x, y: x[None].gather(a := any_axis(rng, x[None]), indices(x[None], y[None], a)),
    lambda rng, x, y: x[None, None][:, :, None].transpose(0, -1)[
        -1 - indices(x[None], y, -1).flatten()[:5, None]
    ],
    lambda rng, x, y: x + torch.arange(x.numel()).view(x.shape) % 3,
    lambda rng, x, y: x + torch.randint(3, x.shape),
    lambda rng, x, y: x.double().cumsum(any_axis(rng, x)).clamp(-9, 9).float(),
    lambda rng, x, y: x.floor_(),
]
ROUNDED = [
    lambda rng, x, y: x.lerp(y, rng.random()).mean(any_axis(rng, x)),
    lambda rng, x, y: torch.linalg.vector_norm(x, dim=any_axis(rng, x)) / (1 + y.norm()),
    lambda rng, x, y: torch.addcmul(x, y, x**3, value=0.5) * (y.square() + 1) ** -0.5,
    lambda rng, x, y: gradient(rng.choice([functional.silu, functional.elu, functional.softplus]), x, y),
    lambda rng, x, y: gradient(rng.choice([torch.tanh, torch.sigmoid, torch.relu]), x, y),
    lambda rng, x, y: gradient(lambda z: z.softmax(any_axis(rng, x)), x, y),
    lambda rng, x, y: gradient(lambda z: z.log_softmax(any_axis(rng, x)) / x.numel(), x, y),
    lambda rng, x, y: gradient(lambda z: any_view(rng, z), x, y),
]


def random_program(seed):
    def program(*inputs):
        rng, values = random.Random(seed), list(inputs)

        def apply(operation):
            x = rng.choice([one for one in values if one.numel() < 50_000][-5:])
            y = rng.choice([one for one in values if one.shape == x.shape or one.ndim == 0]).expand_as(x)
            return operation(rng, x, y)

        for _ in range(rng.randint(1, 25)):
            values.append(apply(rng.choice(EXACT)))
        kept = [*rng.sample(values, 2), values[-1], apply(rng.choice(ROUNDED))]
        return torch.cat([one.flatten() for one in kept])

    return program


@pytest.mark.slow
@each_build
def test_random_programs_equal_eager_torch(kernels):
    """Their views overlap, they write in place, and some of their operations are left to torch."""
    for seed in range(150):
        rng, function = random.Random(seed), random_program(seed)
        shape = rng.choice([(5,), (1030,), (7, 3), (33, 16), (70, 520), (2, 600), (3, 1, 17), (2, 3, 4, 5)])
        torch.manual_seed(seed)
        own, fresh = ([torch.randint(-12, 13, shape) / 4 for _ in range(3)] for _ in range(2))
        program = native(kernels, function, *own)
        for mine, theirs in zip(own, fresh, strict=True):
            mine.copy_(theirs)
        for run in range(2):
            torch.manual_seed(run)
            expected = function(*fresh)
            torch.manual_seed(run)
            with computing_on("cpu", rng.randint(1, 3)):
                result = program()
            torch.testing.assert_close(result, expected, rtol=2e-4, atol=2e-4, msg=lambda m: f"{seed}: {m}")  # noqa: B023
            torch.testing.assert_close(own, fresh, rtol=0, atol=0)


@pytest.mark.parametrize("is_affine", [True, False])
def test_layer_normalization_and_batched_products_need_no_torch(kernels, is_affine):
    torch.manual_seed(0)
    shapes = [(3, 161, 7), (3, 7, 70), *[(70,)] * 2 * is_affine]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def gradients(x, weight, *affine):
        value = functional.layer_norm(x.bmm(weight) + 5, (70,), *affine).tanh().sum()
        return torch.cat([one.flatten() for one in torch.autograd.grad(value, [x, weight, *affine])])

    program = native(kernels, gradients, *tensors)
    assert not left_to_torch(program)
    with computing_on("cpu", 2):
        torch.testing.assert_close(program(), gradients(*tensors), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("wrong", [-1, 3, 2**40])
def test_an_index_out_of_range_is_an_error(kernels, wrong):
    index = torch.tensor([0, 2])
    program = native(kernels, lambda x, index: x.index_select(0, index), torch.ones(3, 4), index)
    index[1] = wrong
    with pytest.raises(IndexError):
        program()


def test_adam_goes_through_the_parameters_in_one_pass(kernels):
    module = nn.Linear(40, 50, bias=False)
    optimizer = FlatOptimizer(module, 0.5)
    program = native(
        kernels,
        lambda x: optimizer.minimize(lambda: (loss := module(x).sum(), loss[None])),
        torch.ones(2, 40),
    )
    moments = {
        optimizer._adam.mean.data_ptr(),
        optimizer._adam.square.data_ptr(),
        optimizer.vector.data_ptr(),
    }
    calls = [one for one in program.instructions if isinstance(one, Call) and one.kernel != "multiply"]
    touched = [moments & {view.address() for view in call.views()} for call in calls]
    assert [one for one in touched if one] == [moments]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_gets_its_own_call_in_order(needs_compiler, dtype):
    step = CompiledStep(lambda total, x, n: total.add_(x * n), [torch.zeros(2, dtype=dtype)], "native")
    rows, counts = torch.arange(6, dtype=dtype).view(2, 3).t(), torch.arange(3)
    sums = (rows * counts[:, None]).repeat(2, 1).cumsum(0)
    assert torch.equal(torch.cat([step.each(rows, counts), step.each(rows, counts)]), sums)
    assert step.is_native
