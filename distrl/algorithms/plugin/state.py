"""Modules, optimisers and generators as named arrays, and back."""

import json

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrl.compute.transfer import Uploader
from distrl.core.errors import InputError
from distrl.core.specs import Arrays

Part = nn.Module | Optimizer | np.random.Generator


def module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A buffer that holds an infinity is a mask that every process makes alike, and stays behind."""
    buffers = {name: one for name, one in module.named_buffers() if not one.isinf().any()}
    return {name: one.detach() for name, one in (*module.named_parameters(), *buffers.items())}


def load_module(module: nn.Module, arrays: Arrays) -> None:
    tensors = module_tensors(module)
    for name in tensors | arrays:
        given, own = (list(side[name].shape) if name in side else "absent" for side in (arrays, tensors))
        if given != own:
            raise InputError(
                f"'{name}' is {given} in the weights, but {own} in this {type(module).__name__}. Both halves "
                "must build the same network, and stored weights need the code and config that made them."
            )
    for device in {tensor.device for tensor in tensors.values()}:
        there = {name: arrays[name] for name, tensor in tensors.items() if tensor.device == device}
        for name, uploaded in Uploader(device).arrays(there).items():
            tensors[name].copy_(uploaded)


def part_state(part: Part) -> Arrays:
    if isinstance(part, np.random.Generator):
        return {"state": np.frombuffer(json.dumps(part.bit_generator.state).encode(), np.uint8)}
    if isinstance(part, nn.Module):
        tensors = module_tensors(part)
    else:
        tensors = {
            f"{number}/{name}": torch.as_tensor(value)
            for number, slots in part.state_dict()["state"].items()
            for name, value in slots.items()
            if value is not None
        }
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def load_part(part: Part, arrays: Arrays) -> None:
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = json.loads(arrays["state"].tobytes())
    elif isinstance(part, nn.Module):
        load_module(part, arrays)
    else:
        slots: dict[int, dict[str, Tensor]] = {}
        for key, array in arrays.items():
            number, _, name = key.partition("/")
            slots.setdefault(int(number), {})[name] = torch.tensor(array)
        part.load_state_dict(part.state_dict() | {"state": slots})
