"""A module's parameters and their optimiser, in operations that a graph can hold."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from distrl.compute.adam import EPSILON, AdamState, adam_step, clip_norm
from distrl.compute.flat import FlatParameters
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import WHOLE, Shard
from distrl.core.specs import Arrays


class FlatOptimizer:
    def __init__(
        self,
        module: nn.Module,
        max_grad_norm: float | None,
        optimizer: Literal["adam", "sgd"] = "adam",
        epsilon: float = EPSILON,
        shard: Shard = WHOLE,
    ) -> None:
        """With several ranks, a loss and its metrics are means over this rank's `shard` of the rows."""
        self._shard = shard
        self.parameters = FlatParameters(module)
        self.vector = vector = self.parameters.vector
        # A user's module may ignore the seed.
        shard.ranks.align([vector, *self.parameters.constants.values()])
        self.learning_rate = vector.new_zeros(())
        self._adam = AdamState.zeros_like(vector)
        self._vectors = {"weights": vector, "adam_mean": self._adam.mean, "adam_square": self._adam.square}
        self._max_grad_norm, self._optimizer, self._epsilon = max_grad_norm, optimizer, epsilon

    def descend(self, loss: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        """One gradient step. `loss` returns the scalar to minimise and a vector of metrics.

        Returns those metrics, followed by the gradient's norm before clipping.
        """
        gradient, metrics = self.parameters.gradient(self.vector, loss)
        if not self._shard.is_whole:
            both = self._shard.mean(torch.cat([gradient, metrics]))
            gradient, metrics = both[: len(gradient)], both[len(gradient) :]
        gradient, norm = clip_norm(gradient, self._max_grad_norm)
        if self._optimizer == "sgd":
            self.vector.sub_(gradient * self.learning_rate)
        else:
            adam_step(self.vector, gradient, self._adam, self.learning_rate, self._epsilon)
        return torch.cat([metrics, norm[None]])

    def realign(self) -> None:
        """Takes rank 0's weights. Rounding differences add up there, but fade in Adam's moments."""
        self._shard.ranks.align([self.vector])

    def state(self) -> Arrays:
        state = {"adam_steps": np.array(self._adam.steps.item())}
        for name, vector in self._vectors.items():
            state |= prefixed(name, self.parameters.export(vector.cpu()))  # one read-back
        constants = {name: tensor.cpu().numpy().copy() for name, tensor in self.parameters.constants.items()}
        return state | prefixed("constants", constants)

    def load(self, state: Arrays) -> None:
        self._adam.steps.fill_(float(state["adam_steps"]))
        for name, vector in self._vectors.items():
            self.parameters.restore(vector, section(name, state))
        for name, array in section("constants", state).items():
            self.parameters.constants[name].copy_(torch.tensor(array))
