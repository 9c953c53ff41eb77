"""The network that a config's `network` section describes, for a user's own algorithm."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from distrl.core.errors import InputError
from distrl.core.interfaces import CompileMode, Task
from distrl.core.specs import Array
from distrl.networks.device_towers import DeviceTowers
from distrl.networks.tower import Tower


class Network(nn.Module):
    """The encoder and the dense layers. `output_gain` scales the last layer's first weights."""

    def __init__(self, task: Task, outputs: int, output_gain: float = 1.0) -> None:
        super().__init__()
        if task.network.memory:
            raise InputError("This algorithm's network has no memory. Remove network.memory, and use views.")
        self.stream = Tower(task.inputs, outputs, task.network, output_gain)
        self._on_device: DeviceTowers | None = None

    def act_on(self, device: torch.device, mode: CompileMode) -> None:
        """Moves to an actor's device, and still answers on the host, where the acting half expects that."""
        self._on_device = DeviceTowers([self.stream], device, mode)

    def forward(self, inputs: Mapping[str, Array | Tensor]) -> Tensor:
        """Inputs [row, ...] by name, on any device -> [row, output]"""
        if self._on_device:
            arrays = {
                name: one.numpy(force=True) if isinstance(one, Tensor) else one
                for name, one in inputs.items()
            }
            return torch.from_numpy(self._on_device(arrays, None)[0])
        device = next(self.parameters()).device
        tensors = {name: _tensor(one).to(device) for name, one in inputs.items()}
        output: Tensor = self.stream(self.stream.encoder(tensors))
        return output


def _tensor(values: Array | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=["C", "A", "W"]))
