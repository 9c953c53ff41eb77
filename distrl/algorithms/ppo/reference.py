"""A past copy of the policy, near which a penalty keeps it.

Gradient play circles around a game's mixed equilibrium. A pull towards a fixed policy makes it converge, and
renewing that policy now and then removes the pull's bias, as in NashPG.
"""

import copy

import numpy as np
import torch

from distrl.algorithms.ppo.network import ActorCritic
from distrl.core.parameters import prefixed, section, with_shape
from distrl.core.specs import Arrays

_KEY = "reference"


class ReferencePolicy:
    def __init__(self, network: ActorCritic, every: int) -> None:
        """It becomes a copy of `network` again after `every` updates."""
        self.network, self._trained = copy.deepcopy(network).requires_grad_(False), network
        self._every, self._age = every, every

    def begin_update(self) -> None:
        if self._age >= self._every:
            self.network.load_state_dict(self._trained.state_dict())
            self._age = 0
        self._age += 1

    def state(self) -> Arrays:
        arrays = {name: one.float().cpu().numpy().copy() for name, one in self.network.state_dict().items()}
        return prefixed(_KEY, arrays | {"age": np.array(self._age)})

    def load(self, state: Arrays) -> None:
        if own := section(_KEY, state):
            for name, tensor in self.network.state_dict().items():
                tensor.copy_(torch.tensor(with_shape(own, name, tensor.shape)))
            self._age = int(own["age"])
