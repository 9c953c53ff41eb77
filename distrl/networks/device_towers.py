"""Towers for acting on a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distrl.compute.transfer import Uploader
from distrl.core.interfaces import CompileMode
from distrl.core.specs import Array, Arrays
from distrl.networks.device_call import DeviceCall
from distrl.networks.forward import Forward, Result
from distrl.networks.shapes import MEMORY
from distrl.networks.tower import Tower, tower_tensors


class DeviceTowers(Forward):
    is_asynchronous = True

    def __init__(self, towers: Sequence[Tower], device: torch.device, mode: CompileMode) -> None:
        """Moves the `towers` to the device."""
        self._towers, self._device, self._mode = [tower.to(device) for tower in towers], device, mode
        self._read = list(dict.fromkeys(name for tower in towers for name in tower.input_names))
        self._upload, self._call = Uploader(device), DeviceCall(self._step, device, mode)

    def load(self, weights: Arrays, *names: str) -> None:
        """In place, since the graphs hold the addresses."""
        targets: dict[str, Tensor] = {}
        for tower, name in zip(self._towers, names, strict=True):
            targets |= tower_tensors(tower, name, weights)
        uploaded = self._upload.arrays({name: weights[name] for name in targets})
        for name, target in targets.items():
            target.copy_(uploaded[name])

    def __call__(self, inputs: Arrays, state: Array | None) -> Result:
        return self.start(inputs, state)()

    def start(self, inputs: Arrays, state: Array | None) -> Callable[[], Result]:
        read = {name: inputs[name] for name in self._read}
        if state is None:
            wait = self._call.start(read)
            return lambda: (wait(), None)
        wait, size = self._call.start(read | {MEMORY: state}), state.shape[1]
        return lambda: ((both := wait())[:, :-size], both[:, -size:])

    def without_critic(self) -> Forward:
        return self if len(self._towers) == 1 else DeviceTowers(self._towers[:1], self._device, self._mode)

    def _step(self, inputs: dict[str, Tensor]) -> Tensor:
        """All outputs, then all states."""
        count = len(self._towers)
        before = inputs[MEMORY].chunk(count, 1) if MEMORY in inputs else [None] * count
        steps = [tower.step(inputs, state) for tower, state in zip(self._towers, before, strict=True)]
        pieces = [output for output, _ in steps] + [state for _, state in steps if state is not None]
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
