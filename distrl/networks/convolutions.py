"""The encoders for one image or board."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from distrl.core.specs import Column
from distrl.networks.layers import ACTIVATIONS, HIDDEN_GAIN, initialized
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import REDUCTIONS, convolved_size, grid_codes, head_channels

_RESIDUAL_BLOCKS = 2
_RESIDUAL_GAIN = 0.4  # of a block's last layer, so that six blocks do not blow up the first outputs


class _ConvEncoder(nn.Module):
    """[batch, height, width, channel] of any type -> float32 [batch, encoder_width].

    It computes in `dtype`, with weights that stay float32. Channels stay last in memory, the order in which
    convolutions are quickest.
    """

    dense: nn.Linear

    def __init__(self, column: Column, settings: NetworkSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self._activation, self._initializer = ACTIVATIONS[settings.activation], settings.initializer
        self._scale, self._dtype = column.scale, dtype

    def forward(self, images: Tensor) -> Tensor:
        x = self._feature_maps(images.to(self._dtype).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)
        weight, bias = self.dense.weight.to(self._dtype), self.dense.bias.to(self._dtype)
        return self._activation(functional.linear(x, weight, bias)).float()

    def _feature_maps(self, x: Tensor) -> Tensor:
        """[batch, channel, height, width], in and out."""
        raise NotImplementedError

    def _same_size_layer(
        self, inputs: int, outputs: int, kernel: int, gain: float = HIDDEN_GAIN
    ) -> nn.Conv2d:
        return initialized(nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2), self._initializer, gain)

    def _convolve(self, layer: nn.Module, x: Tensor, is_first: bool = False) -> Tensor:
        assert isinstance(layer, nn.Conv2d) and layer.bias is not None
        # Scaling the first weights saves a pass over all the pixels.
        weight = layer.weight * self._scale if is_first and self._scale != 1 else layer.weight
        bias = layer.bias.to(self._dtype)
        return functional.conv2d(x, weight.to(self._dtype), bias, layer.stride, layer.padding)


class ImageEncoder(_ConvEncoder):
    """`simple` and `nature_cnn` (Mnih et al. 2013, 2015), and `resnet` (Espeholt et al. 2018)."""

    def __init__(self, column: Column, settings: NetworkSettings, dtype: torch.dtype) -> None:
        super().__init__(column, settings, dtype)
        self._reductions, self._is_residual = REDUCTIONS[settings.encoder], settings.encoder == "resnet"
        self.layers, inputs = nn.ModuleList(), column.shape[2]
        for channels, kernel, stride in self._reductions:
            if self._is_residual:
                self.layers.append(self._same_size_layer(inputs, channels, 3, 1.0))
                for gain in (HIDDEN_GAIN, _RESIDUAL_GAIN) * _RESIDUAL_BLOCKS:
                    self.layers.append(self._same_size_layer(channels, channels, 3, gain))
            else:
                self.layers.append(
                    initialized(nn.Conv2d(inputs, channels, kernel, stride), self._initializer)
                )
            inputs = channels
        dense = nn.Linear(convolved_size(settings.encoder, column.shape), settings.encoder_width)
        self.dense = initialized(dense, self._initializer)

    def _feature_maps(self, x: Tensor) -> Tensor:
        layers = iter(self.layers)
        for stage, (_, kernel, stride) in enumerate(self._reductions):
            x = self._convolve(next(layers), x, is_first=stage == 0)
            if self._is_residual:
                x = functional.max_pool2d(x, kernel, stride)
                for _ in range(_RESIDUAL_BLOCKS):
                    inner = self._convolve(next(layers), self._activation(x))
                    x = x + self._convolve(next(layers), self._activation(inner))
            else:
                x = self._activation(x)
        return self._activation(x) if self._is_residual else x


class GridEncoder(ImageEncoder):
    """`grid`: one convolution, as for MinAtar (Young and Tian 2019).

    A grid of bytes often holds small codes for kinds of things, in a space that says 0 to 255. Divided by 255
    they would hardly differ, so each small value also gets a plane that marks where it is.
    """

    def __init__(self, column: Column, settings: NetworkSettings, dtype: torch.dtype) -> None:
        *sides, channels = column.shape
        codes = grid_codes(column)
        planes = replace(column, shape=(*sides, channels * (1 + codes)), peak=1)
        super().__init__(planes if codes else column, settings, dtype)
        self._codes, self._value_scale = codes, column.scale

    def forward(self, images: Tensor) -> Tensor:
        if self._codes:
            values = images.float()
            codes = torch.arange(1, 1 + self._codes, dtype=torch.float32, device=images.device)
            marks = (values[..., None] == codes).float().flatten(3)
            images = torch.cat([values * self._value_scale, marks], 3)
        return super().forward(images)


class BoardEncoder(_ConvEncoder):
    """`board`: the residual network of AlphaZero (Silver et al. 2018), without batch norm."""

    def __init__(self, column: Column, settings: NetworkSettings, dtype: torch.dtype) -> None:
        super().__init__(column, settings, dtype)
        channels, layer = settings.channels, self._same_size_layer
        self.stem = layer(column.shape[2], channels, 3)
        # With no normalisation, each block must start small, or the variance would double in every one.
        last_gain = 0.5 / math.sqrt(settings.blocks)
        self.first = nn.ModuleList(layer(channels, channels, 3) for _ in range(settings.blocks))
        self.second = nn.ModuleList(layer(channels, channels, 3, last_gain) for _ in self.first)
        self.head = layer(channels, head_channels(settings), 1)
        dense = nn.Linear(math.prod(column.shape[:2]) * head_channels(settings), settings.encoder_width)
        self.dense = initialized(dense, self._initializer)

    def _feature_maps(self, x: Tensor) -> Tensor:
        x = self._activation(self._convolve(self.stem, x, is_first=True))
        for first, second in zip(self.first, self.second, strict=True):
            x = self._activation(x + self._convolve(second, self._activation(self._convolve(first, x))))
        return self._activation(self._convolve(self.head, x))


def as_board(vectors: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """[batch, value] -> [batch, height, width, channel]. Each value after the planes fills a plane."""
    size = math.prod(shape)
    planes = vectors[:, :size].reshape(-1, *shape).permute(0, 2, 3, 1)
    if vectors.shape[1] == size:
        return planes.contiguous()
    return torch.cat([planes, vectors[:, None, None, size:].expand(-1, *shape[1:], -1)], 3)
