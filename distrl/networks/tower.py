"""A whole network from named inputs to outputs: encoder, memory, then dense layers."""

import itertools

import numpy as np
import torch
from torch import Tensor

from distrl.core.specs import Array, Arrays
from distrl.core.views import Inputs
from distrl.networks.encoders import Tensors, build_encoder
from distrl.networks.memory import LSTM
from distrl.networks.mlp import MLP
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import CONTINUES, LAST_ACTION


class Tower(MLP):
    def __init__(
        self,
        inputs: Inputs,
        outputs: int,
        settings: NetworkSettings,
        output_gain: float,
        dtype: torch.dtype = torch.float32,
        layer_norm: bool = False,
    ) -> None:
        encoder = build_encoder(inputs, settings, dtype)
        super().__init__(
            (encoder.size + settings.memory, *settings.hidden, outputs), settings, output_gain, layer_norm
        )
        self.encoder = encoder
        self.memory = (
            LSTM(encoder.size + inputs.acting[LAST_ACTION].size, settings) if settings.memory else None
        )

    def recall(self, features: Tensor, inputs: Tensors, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Adds the memory's output to the encoder's features, which still reach the dense layers directly."""
        if self.memory is None:
            return features, None
        recalled, state = self.memory(
            torch.cat([features, inputs[LAST_ACTION]], 1), state, inputs.get(CONTINUES)
        )
        return torch.cat([features, recalled], 1), state

    def step(self, inputs: Tensors, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The outputs [env, output], and the memory's next state if there is one."""
        features, state = self.recall(self.encoder(inputs), inputs, state)
        return self(features), state


class ActingTower:
    """A `Tower` on NumPy arrays, one step at a time."""

    def __init__(
        self,
        inputs: Inputs,
        outputs: int,
        settings: NetworkSettings,
        layer_norm: bool = False,
        device: str = "cpu",
    ) -> None:
        with torch.random.fork_rng(devices=[]):  # an orthogonal start takes long, and `load` replaces it
            quick = settings.model_copy(update={"initializer": "variance_scaling"})
            self.module = Tower(inputs, outputs, quick, 1.0, layer_norm=layer_norm).requires_grad_(False)
        self.module.to(device)
        self._device = device

    def load(self, weights: Arrays, name: str) -> None:
        for key, tensor in itertools.chain(self.module.named_parameters(), self.module.named_buffers()):
            if f"{name}.{key}" in weights:
                tensor.copy_(torch.tensor(weights[f"{name}.{key}"]))

    @torch.no_grad()
    def __call__(self, inputs: Arrays, state: Array | None) -> tuple[Array, Array | None]:
        tensors = {name: self._tensor(array) for name, array in inputs.items()}
        output, after = self.module.step(tensors, None if state is None else self._tensor(state))
        return output.cpu().numpy(), None if after is None else after.cpu().numpy()

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "A", "W"])).to(self._device)


def loaded_policy(
    weights: Arrays, inputs: Inputs, outputs: int, settings: NetworkSettings, layer_norm: bool = False
) -> Tower:
    """The stream that `weights` call `policy`, frozen."""
    stream = ActingTower(inputs, outputs, settings, layer_norm)
    stream.load(weights, "policy")
    return stream.module
