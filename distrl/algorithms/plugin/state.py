"""Saves a user's modules, tensors, optimisers, schedulers and generators as named arrays, and loads them."""

import json
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from distrl.compute.transfer import Uploader
from distrl.core.errors import InputError
from distrl.core.specs import Array, Arrays

Part = nn.Module | Tensor | Optimizer | LRScheduler | np.random.Generator | torch.Generator

_MAX_ITEMS, _MAX_DEPTH = 1000, 3  # a longer list is data, such as a replay
_GROUPS = "groups"


def module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A buffer with an infinity is left out: it is a constant mask."""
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


def parts_in(holder: Mapping[str, Any], depth: int = 0) -> Iterator[tuple[str, Part]]:
    """Everything that can be saved, by name. An item of a list, tuple or dict is named like `critics[0]`."""
    for name, one in holder.items():
        if isinstance(one, Part):
            yield name, one
        if isinstance(one, LRScheduler):
            one = getattr(one, "_schedulers", None)  # those that it chains
        if isinstance(one, list | tuple | dict) and len(one) <= _MAX_ITEMS and depth < _MAX_DEPTH:
            items = one.items() if isinstance(one, dict) else enumerate(one)
            yield from parts_in({f"{name}[{key}]".replace("/", "|"): it for key, it in items}, depth + 1)


def part_state(part: Part) -> Arrays:
    if isinstance(part, np.random.Generator):
        return {"state": _as_json(part.bit_generator.state)}
    if isinstance(part, torch.Generator):
        return {"bytes": part.get_state().numpy()}
    if isinstance(part, LRScheduler):
        return {"numbers": _as_json(_numbers(vars(part)))}
    if isinstance(part, Tensor):
        return {"tensor": _as_array(part)} if _can_be_saved(part) else {}
    if isinstance(part, nn.Module):
        return {name: _as_array(tensor) for name, tensor in module_tensors(part).items()}
    slots = {
        f"{number}/{name}": _as_array(torch.as_tensor(value))
        for number, slots in part.state_dict()["state"].items()
        for name, value in slots.items()
        if value is not None
    }
    return slots | {_GROUPS: _as_json(list(map(_numbers, part.param_groups)))}


def load_part(part: Part, arrays: Arrays) -> None:
    """`arrays` may hold only what a subclass stored under the same name, so any key may be missing."""
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = json.loads(arrays["state"].tobytes())
    elif isinstance(part, torch.Generator):
        if len(arrays.get("bytes", ())) == len(part.get_state()):  # each kind of device has its own
            part.set_state(torch.tensor(arrays["bytes"]))
    elif isinstance(part, LRScheduler):
        if "numbers" in arrays:
            _set_numbers(vars(part), json.loads(arrays["numbers"].tobytes()))
    elif isinstance(part, Tensor):
        if "tensor" in arrays:
            _load_tensor(part, arrays["tensor"])
    elif isinstance(part, nn.Module):
        load_module(part, arrays)
    else:
        _load_optimizer(part, dict(arrays))


def _load_optimizer(optimizer: Optimizer, arrays: Arrays) -> None:
    groups = json.loads(arrays.pop(_GROUPS).tobytes()) if _GROUPS in arrays else []
    slots: dict[int, dict[str, Tensor]] = {}
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        slots.setdefault(int(number), {})[name] = torch.tensor(array)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
    for group, numbers in zip(optimizer.param_groups, groups, strict=False):
        _set_numbers(group, numbers)


def _load_tensor(tensor: Tensor, array: Array) -> None:
    """A tensor that is not trained may be a scratch buffer, so it is skipped if its shape has changed."""
    if array.shape == tensor.shape and 0 not in tensor.stride():
        tensor.detach().copy_(torch.tensor(array))
    elif tensor.requires_grad and tensor.is_leaf:
        raise InputError(
            f"A trained tensor is {list(array.shape)} in the checkpoint, but {list(tensor.shape)} now. A "
            "stored run needs the code and config that made it."
        )


def _can_be_saved(tensor: Tensor) -> bool:
    """A tensor that is neither trained nor finite is a mask, or has not been filled yet."""
    is_plain = tensor.layout == torch.strided and not tensor.is_complex()
    return is_plain and (tensor.requires_grad or bool(tensor.isfinite().all()))


def _numbers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that training may change, such as `lr`, but not switches for a device, such as `fused`."""

    def is_number(one: Any) -> bool:
        if isinstance(one, Tensor):
            return one.numel() == 1 and not one.requires_grad
        return isinstance(one, Real) and not isinstance(one, bool)

    return {
        name: one
        for name, one in fields.items()
        if is_number(one) or (isinstance(one, list | tuple) and one and all(map(is_number, one)))
    }


def _set_numbers(fields: dict[str, Any], numbers: Mapping[str, Any]) -> None:
    for name, number in numbers.items():
        if isinstance(old := fields.get(name), Tensor):
            old.fill_(number)
        else:
            fields[name] = tuple(number) if isinstance(old, tuple) else number


def _as_array(tensor: Tensor) -> Array:
    widened = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # NumPy lacks that type
    return widened.detach().cpu().numpy().copy()


def _as_json(value: Any) -> Array:
    return np.frombuffer(json.dumps(value, default=lambda number: number.item()).encode(), np.uint8)
