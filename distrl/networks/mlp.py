"""A multilayer perceptron, for learning."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distrl.compute.perceptron import Perceptron, is_narrow
from distrl.networks.activations import ACTIVATIONS
from distrl.networks.initializers import HIDDEN_GAIN, initialized
from distrl.networks.settings import NORM_EPSILON, NetworkSettings


class MLP(nn.Module):
    """[batch, sizes[0]] -> [batch, sizes[-1]]. The last layer has no activation."""

    def __init__(
        self, sizes: Sequence[int], settings: NetworkSettings, output_gain: float, layer_norm: bool = False
    ) -> None:
        super().__init__()
        layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        for layer in layers:
            initialized(layer, settings.initializer, output_gain if layer is layers[-1] else HIDDEN_GAIN)
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(nn.LayerNorm(size, NORM_EPSILON) for size in sizes[1:-1] if layer_norm)
        self.hidden_size = sizes[-2]
        self._activation = ACTIVATIONS[settings.activation]
        self._activation_name = settings.activation
        self._is_narrow = not layer_norm and is_narrow(sizes, settings.activation)

    def forward(self, features: Tensor) -> Tensor:
        if self._is_narrow and self._may_fuse(features):
            parameters = self.layers.parameters()
            output: Tensor = Perceptron.apply(features, self._activation_name, self._activation, *parameters)
            return output
        return self.output(self.hidden(features))

    def hidden(self, features: Tensor) -> Tensor:
        for index, layer in enumerate(list(self.layers)[:-1]):
            features = self._activation(self.norms[index](layer(features)) if self.norms else layer(features))
        return features

    def output(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.layers[-1](hidden)
        return output

    def _may_fuse(self, features: Tensor) -> bool:
        is_trained = torch.is_grad_enabled() and next(self.layers.parameters()).requires_grad
        is_plain = features.is_cpu and features.dtype == torch.float32 and features.dim() == 2
        return is_trained and is_plain and not features.requires_grad
