"""The encoder `board`: the residual network of AlphaZero (Silver et al. 2018), without batch norm."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from distrl.core.specs import Column
from distrl.networks.activations import ACTIVATIONS
from distrl.networks.initializers import HIDDEN_GAIN, initialized
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import head_channels


class BoardEncoder(nn.Module):
    """[batch, height, width, channel] of any type -> float32 [batch, encoder_width].

    It computes in `dtype`, with weights that stay float32, and with channels last in memory.
    """

    def __init__(self, column: Column, settings: NetworkSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self._activation = ACTIVATIONS[settings.activation]
        self._scale, self._dtype, channels = column.scale, dtype, settings.channels

        def convolution(inputs: int, outputs: int, kernel: int, gain: float = HIDDEN_GAIN) -> nn.Conv2d:
            return initialized(nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2), settings.initializer, gain)

        self.stem = convolution(column.shape[2], channels, 3)
        # With no normalisation, each block must start small, or the variance would double in every one.
        last_gain = 0.5 / math.sqrt(settings.blocks)
        self.first = nn.ModuleList(convolution(channels, channels, 3) for _ in range(settings.blocks))
        self.second = nn.ModuleList(convolution(channels, channels, 3, last_gain) for _ in self.first)
        self.head = convolution(channels, head_channels(settings), 1)
        dense = nn.Linear(math.prod(column.shape[:2]) * head_channels(settings), settings.encoder_width)
        self.dense = initialized(dense, settings.initializer)

    def forward(self, boards: Tensor) -> Tensor:
        activate, x = self._activation, boards.to(self._dtype).permute(0, 3, 1, 2)
        x = activate(self._convolve(self.stem, x, self._scale))
        for first, second in zip(self.first, self.second, strict=True):
            x = activate(x + self._convolve(second, activate(self._convolve(first, x))))
        x = activate(self._convolve(self.head, x)).permute(0, 2, 3, 1).flatten(1)
        weight, bias = self.dense.weight.to(self._dtype), self.dense.bias.to(self._dtype)
        return activate(functional.linear(x, weight, bias)).float()

    def _convolve(self, layer: nn.Module, x: Tensor, scale: float = 1.0) -> Tensor:
        assert isinstance(layer, nn.Conv2d) and layer.bias is not None
        weight = layer.weight if scale == 1 else layer.weight * scale
        return functional.conv2d(
            x, weight.to(self._dtype), layer.bias.to(self._dtype), layer.stride, layer.padding
        )


def as_board(vectors: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """[batch, value] -> [batch, height, width, channel]. Each value after the planes fills a plane."""
    size = math.prod(shape)
    planes = vectors[:, :size].reshape(-1, *shape).permute(0, 2, 3, 1)
    if vectors.shape[1] == size:
        return planes.contiguous()
    return torch.cat([planes, vectors[:, None, None, size:].expand(-1, *shape[1:], -1)], 3)
