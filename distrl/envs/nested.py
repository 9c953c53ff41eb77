"""Walks values that are nested in dicts and tuples, and moves them between NumPy and a torch device."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distrl.core.arrays import is_tensor

if TYPE_CHECKING:
    import torch


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """Whatever has `items`, as a TensorDict does, becomes a plain dict."""
    if hasattr(nested, "items"):
        return {key: map_leaves(function, value) for key, value in nested.items()}
    if isinstance(nested, tuple):
        return tuple(map_leaves(function, value) for value in nested)
    return function(nested)


def leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, nested)
    return found


def device_of(nested: Any) -> "torch.device | None":
    """Returns the device of the first tensor, or None if there is none."""
    return next((leaf.device for leaf in leaves(nested) if is_tensor(leaf)), None)


def to_numpy(nested: Any) -> Any:
    """Converts the tensors, and leaves the rest. An array may share its memory with a tensor on the CPU."""

    def convert(leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf
        has_numpy_type = leaf.dtype != sys.modules["torch"].bfloat16
        return (leaf if has_numpy_type else leaf.float()).detach().cpu().numpy()[()]

    return map_leaves(convert, nested)


def to_device(nested: Any, device: "torch.device | None") -> Any:
    """Converts arrays to tensors on `device`. With None, they stay arrays."""
    if device is None:
        return nested
    return map_leaves(lambda leaf: sys.modules["torch"].as_tensor(leaf, device=device), nested)
