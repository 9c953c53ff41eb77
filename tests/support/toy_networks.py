"""Encoders as users write them."""

from typing import ClassVar

import torch
from torch import nn


class Listener(nn.Module):
    """Takes any inputs and any views."""

    def __init__(self, shapes):
        super().__init__()
        self.layer = nn.Linear(1, 4)

    def forward(self, inputs):
        return self.layer(sum(one.reshape(len(one), -1).mean(1, keepdim=True) for one in inputs.values()))

    def auxiliary_loss(self, features, inputs):
        return features.square().mean(1)


class Untidy(nn.Module):
    """Has a random buffer, a frozen layer, an unused one, dropout, batch norm, and attention with a mask."""

    views: ClassVar = {"obs": "-2:0", "next": {"column": "obs", "shift": 1}}

    def __init__(self, shapes, width=8):
        super().__init__()
        self.register_buffer("projection", torch.randn(shapes["obs"][1], width))
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(3))
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.unused = nn.Linear(1, 1)
        self.attend = nn.TransformerEncoderLayer(width, 2, 16, batch_first=True)
        self.tail = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(width))
        self.predict = nn.Linear(width, shapes["next"][0])

    def forward(self, inputs):
        return self.tail(
            self.attend(self.frozen(inputs["obs"].mul_(2) @ self.projection), self.causal)[:, -1]
        )

    def auxiliary_loss(self, features, inputs):
        return (self.predict(features) - inputs["next"]).square().mean(1)


class _RelocatingGRU(nn.GRU):
    def flatten_parameters(self):
        """Moves the weights to other memory, as torch does for cuDNN."""
        for weight in self._flat_weights:
            weight.data = weight.data.clone()


class Recurrent(nn.Module):
    views: ClassVar = {"obs": "-2:0"}

    def __init__(self, shapes):
        super().__init__()
        self.gru = _RelocatingGRU(shapes["obs"][1], 8, 2, batch_first=True, dropout=0.5)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5)
        self.dropout = nn.Dropout(0.5)

    def forward(self, inputs):
        self.gru.flatten_parameters()
        return self.dropout(self.lstm(self.gru(inputs["obs"])[0])[0][:, -1])


class Broken(nn.Module):
    def __init__(self, shapes, fault="raise"):
        super().__init__()
        self.fault = fault

    def forward(self, inputs):
        if self.fault == "squeeze":
            return inputs["obs"].squeeze()
        return inputs["obs"].sum() if self.fault == "scalar" else inputs["camera"]


class Shapeless(nn.Module):
    """As a known model, it forgets that a step has several outcomes."""

    def __init__(self, **env_args):
        super().__init__()

    def forward(self, observation, action):
        return action.sum(1), action.sum(1), observation
