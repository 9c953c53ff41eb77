"""The two networks of random network distillation. They have their own module, as it imports torch."""

import itertools
import math

import numpy as np
import torch
from torch import nn

from distrl.core.parameters import with_shape
from distrl.core.specs import Array, Arrays

_OUTPUTS = 32
_MINIBATCH_ROWS = 256


class RNDNetworks:
    def __init__(self, inputs: int, hidden: int, learning_rate: float, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            # The predictor is the deeper, so that it can match the target wherever it has data.
            target, predictor = _mlp(inputs, hidden, _OUTPUTS), _mlp(inputs, hidden, hidden, _OUTPUTS)
        self._networks = nn.ModuleDict({"target": target.requires_grad_(False), "predictor": predictor})
        self._adam = torch.optim.Adam(predictor.parameters(), learning_rate, fused=True)

    def measure_and_learn(self, features: Array) -> Array:
        """Trains for one pass on features [row, feature], and returns the squared errors [row] before it."""
        inputs, predictor = torch.from_numpy(features), self._networks["predictor"]
        with torch.no_grad():
            targets = self._networks["target"](inputs)
            errors: Array = (predictor(inputs) - targets).square().mean(1).numpy()
        passes = math.ceil(len(inputs) / _MINIBATCH_ROWS)
        for first in range(passes):  # strided, so that each minibatch spans the batch's time
            self._adam.zero_grad()
            (predictor(inputs[first::passes]) - targets[first::passes]).square().mean().backward()
            self._adam.step()
        return errors

    def state(self) -> Arrays:
        tensors = dict(self._networks.state_dict())
        for index, moments in self._adam.state_dict()["state"].items():
            tensors |= {f"adam.{index}.{name}": tensor for name, tensor in moments.items()}
        return {name: np.array(tensor.numpy()) for name, tensor in tensors.items()}

    def load(self, state: Arrays) -> None:
        weights = {name: torch.tensor(state[name]) for name in self._networks.state_dict()}
        self._networks.load_state_dict(weights)
        moments: dict[int, dict[str, torch.Tensor]] = {}
        if any(key.startswith("adam.") for key in state):
            # The fused step does not check sizes, and would write beyond a moment that is too small.
            for index, weight in enumerate(self._networks["predictor"].parameters()):
                shapes = {"step": (), "exp_avg": weight.shape, "exp_avg_sq": weight.shape}
                moments[index] = {
                    name: torch.tensor(with_shape(state, f"adam.{index}.{name}", shape), dtype=weight.dtype)
                    for name, shape in shapes.items()
                }
        self._adam.load_state_dict({**self._adam.state_dict(), "state": moments})


def _mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layer = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(layer.weight, math.sqrt(2))
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])
