"""From a model's named inputs to one vector of features, [batch, size]."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from distrl.core.specs import Columns
from distrl.core.views import Inputs
from distrl.networks.convolutions import BoardEncoder, ImageEncoder, as_board
from distrl.networks.mlp import ACTIVATIONS, initialized
from distrl.networks.own_encoder import OwnEncoder
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import encoded_columns, with_board

Tensors = Mapping[str, Tensor]


class FlatEncoder(nn.Module):
    """All inputs side by side."""

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self._scales = {name: column.scale for name, column in columns.items()}
        self.size = sum(column.size for column in columns.values())

    def forward(self, inputs: Tensors) -> Tensor:
        pieces = []
        for name, scale in self._scales.items():
            piece = inputs[name]
            if piece.dim() != 2:
                piece = piece.reshape(piece.shape[0], -1)  # `len` would fix an exported file's batch size
            pieces.append(piece.float() if scale == 1 else piece * scale)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


class ConcatEncoder(nn.Module):
    """Each image through convolutions and a dense layer, the vectors through a dense layer."""

    def __init__(self, columns: Columns, settings: NetworkSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self._board_shape, columns = settings.board_shape, with_board(columns, settings)
        kind = BoardEncoder if settings.encoder == "board" else ImageEncoder
        self._image_names = [name for name, column in columns.items() if column.kind == "image"]
        self.images = nn.ModuleList(kind(columns[name], settings, dtype) for name in self._image_names)
        self.flat = FlatEncoder({name: column for name, column in columns.items() if column.kind != "image"})
        self._activation = ACTIVATIONS[settings.activation]
        if self.flat.size:
            self.vectors = initialized(
                nn.Linear(self.flat.size, settings.encoder_width), settings.initializer
            )
        self.size = settings.encoder_width * (len(self.images) + bool(self.flat.size))

    def forward(self, inputs: Tensors) -> Tensor:
        if self._board_shape:
            inputs = {**inputs, "obs": as_board(inputs["obs"], self._board_shape)}
        pieces = [encode(inputs[name]) for name, encode in zip(self._image_names, self.images, strict=True)]
        if self.flat.size:
            pieces.append(self._activation(self.vectors(self.flat(inputs))))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def build_encoder(
    inputs: Inputs, settings: NetworkSettings, dtype: torch.dtype
) -> FlatEncoder | ConcatEncoder | OwnEncoder:
    if settings.has_own_encoder:
        return OwnEncoder(inputs, settings)
    columns = encoded_columns(inputs.acting)
    return FlatEncoder(columns) if settings.encoder == "none" else ConcatEncoder(columns, settings, dtype)
