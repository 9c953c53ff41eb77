"""Small networks of one shape, trained side by side in one compiled step, each on its own rows."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from distrl.compute.adam import AdamState, fused_adam_step
from distrl.compute.flat import FlatParameters
from distrl.compute.step import CompiledStep
from distrl.core.specs import Array
from distrl.ope.models.features import Features

BATCH = 256
LEARNING_RATE = 3e-3


def hidden_sizes(features: Features) -> tuple[int, int]:
    return (64, 64) if features.size <= 16 else (96, 96)


class _Layers(nn.Module):
    """[member, row, sizes[0]] -> [member, row, sizes[-1]], which is zero at first."""

    def __init__(self, members: int, sizes: Sequence[int], rng: np.random.Generator) -> None:
        super().__init__()

        def drawn(shape: tuple[int, int], bound: float) -> Tensor:
            # All start alike, so that their differences are those of their data.
            return torch.tensor(rng.uniform(-bound, bound, shape), dtype=torch.float32).repeat(members, 1, 1)

        pairs = list(itertools.pairwise(sizes))
        bounds = [math.sqrt(3 / inputs) for inputs, _ in pairs[:-1]] + [0.0]
        self.weights = nn.ParameterList(map(drawn, pairs, bounds))
        self.biases = nn.ParameterList(
            drawn((1, width), bound / 2) for (_, width), bound in zip(pairs, bounds, strict=True)
        )

    def forward(self, x: Tensor, members: slice | None = None) -> Tensor:
        for index, layer in enumerate(zip(self.weights, self.biases, strict=True)):
            weight, bias = (one[members] for one in layer) if members else layer
            x = torch.bmm(x.relu_() if index else x, weight).add_(bias)
        return x


class Ensemble:
    """`loss(outputs, *labels)` gives each row's loss, [member, row]."""

    def __init__(
        self, members: int, sizes: Sequence[int], loss: Callable[..., Tensor], rng: np.random.Generator
    ) -> None:
        self._layers, self._rng = _Layers(members, sizes, rng), rng

        parameters = FlatParameters(self._layers)
        self._vector, self._adam = parameters.vector, AdamState.zeros_like(parameters.vector)

        def gradient(vector: Tensor, inputs: Tensor, *labels: Tensor) -> Tensor:
            def total() -> tuple[Tensor, Tensor]:
                each = loss(self._layers(inputs), *labels).mean(1)
                return each.sum(), each

            return parameters.gradient(vector, total)[0]

        self._gradient = CompiledStep(gradient, [self._vector], "traced")

    @torch.no_grad()
    def __call__(self, inputs: Array, members: slice = slice(None)) -> Array:
        """[member, row, input] -> [member, row, output]"""
        outputs: Array = self._layers(torch.from_numpy(inputs), members).numpy()
        return outputs

    def train(self, arrays: Sequence[Array], batch: int, learning_rate: float) -> None:
        """One pass in a random order over inputs and labels [member, row, ...], of whole batches."""
        members, rows = arrays[0].shape[:2]
        order = self._rng.permutation(rows).reshape(-1, 1, batch) + rows * np.arange(members)[:, None]
        shuffled = (one.reshape(members * rows, *one.shape[2:]).take(order, 0) for one in arrays)
        for minibatch in zip(*map(torch.from_numpy, shuffled), strict=True):
            fused_adam_step(self._vector, self._gradient(*minibatch), self._adam, learning_rate)
