"""The basic layers: initial weights, activations, a multilayer perceptron and an LSTM."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distrl.compute.fusions import Perceptron, is_narrow
from distrl.core.machine import is_amd
from distrl.networks.settings import NORM_EPSILON, Initializer, NetworkSettings

HIDDEN_GAIN = math.sqrt(2)
_TRUNCATED_STD = 0.87962566  # of a standard normal cut off at two

LayerType = TypeVar("LayerType", nn.Linear, nn.Conv2d)


def initialized(layer: LayerType, initializer: Initializer, gain: float = HIDDEN_GAIN) -> LayerType:
    """Draws the weights as `network.initializer` says. Biases start at zero."""
    if initializer == "orthogonal":
        nn.init.orthogonal_(layer.weight, gain)
    else:  # a variance of gain^2 / fan-in
        std = gain / math.sqrt(layer.weight[0].numel()) / _TRUNCATED_STD
        nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class TanhBySigmoid(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1, to 2e-7 in float32."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        gradient: Tensor = torch.ops.aten.tanh_backward(*gradients, *context.saved_tensors)
        return gradient


def _tanh_on_amd(x: Tensor) -> Tensor:
    """torch leaves tanh to Intel's MKL, which there takes ten times as long as torch's own sigmoid."""
    y: Tensor = TanhBySigmoid.apply(x) if x.is_cpu and not torch.compiler.is_exporting() else x.tanh()
    return y


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh_on_amd if is_amd() else torch.tanh,
    "relu": torch.relu,
    "swish": torch.nn.functional.silu,
    "elu": torch.nn.functional.elu,
}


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


class LSTM(nn.Module):
    """An LSTM that resets where an episode starts. The gates are in torch's order.

    Its state is [sequence, 2 * size]: the output, then the cell.
    """

    def __init__(self, inputs: int, settings: NetworkSettings) -> None:
        super().__init__()
        size = settings.memory
        self.input = initialized(nn.Linear(inputs, 4 * size), settings.initializer, 1.0)
        self.recurrent = initialized(nn.Linear(size, 4 * size, bias=False), "orthogonal", 1.0)
        nn.init.ones_(self.input.bias[size : 2 * size])  # at first it forgets little

    def forward(self, inputs: Tensor, state: Tensor, continues: Tensor | None) -> tuple[Tensor, Tensor]:
        """inputs [time * sequence, feature] -> outputs [time * sequence, size], and the last state.

        continues [time * sequence] is 0 at an episode's first step. `state` is right for time 0 as it is.
        """
        output, cell = state.chunk(2, 1)
        outputs, sequences = [], state.shape[0]  # `len` would fix an exported file's batch size
        steps, gates = inputs.shape[0] // sequences, self.input(inputs)
        # The ONNX exporter fails on a split into one piece.
        for t, projected in enumerate(gates.chunk(steps) if steps > 1 else [gates]):
            if t and continues is not None:
                keep = continues[t * sequences : (t + 1) * sequences, None]
                output, cell = output * keep, cell * keep
            input_gate, forget_gate, candidate, output_gate = (projected + self.recurrent(output)).chunk(4, 1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            output = output_gate.sigmoid() * cell.tanh()
            outputs.append(output)
        return torch.cat(outputs), torch.cat([output, cell], 1)
