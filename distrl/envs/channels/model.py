"""`Channel-v0` as a `ddpg.model`: every output at once, with gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrl.envs.channels.tables import read_channel

_FORBIDDEN_LOGIT = -1e4
_MIN_PROBABILITY = 1e-12


class ChannelModel(nn.Module):
    flow: Tensor
    noise_bits: Tensor
    offsets: Tensor

    def __init__(
        self, channel: Any = "trapdoor", alphabet: int | None = None, **episode_settings: Any
    ) -> None:
        super().__init__()
        tables = read_channel(channel, alphabet)
        offsets = np.where(tables.allowed, 0, _FORBIDDEN_LOGIT)
        for name, values in (("flow", tables.flow), ("noise_bits", tables.noise_bits), ("offsets", offsets)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, belief: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the reward [row], output probabilities [row, output] and beliefs [row, output, state]."""
        inputs = (logits.unflatten(1, self.offsets.shape) + self.offsets).softmax(2)
        joint = (belief[:, :, None] * inputs).flatten(1)
        mass = (joint @ self.flow).unflatten(1, (-1, belief.shape[1]))
        outputs = mass.sum(2)
        positive = outputs + _MIN_PROBABILITY
        bits = -(outputs * positive.log2()).sum(1) - (joint * self.noise_bits).sum(1)
        return bits, outputs, mass / positive[:, :, None]
