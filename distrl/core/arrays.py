"""Operations on arrays and tensors. Columns are tensors if an actor in the learner's process made them."""

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.core.specs import Array, rows_of

if TYPE_CHECKING:
    import torch


def is_tensor(values: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    return torch is not None and isinstance(values, torch.Tensor)


def on_host(values: Any) -> Array:
    array: Array = values.cpu().numpy() if is_tensor(values) else values
    return array


def concatenate(pieces: Sequence[Any], axis: int = 0) -> Any:
    if not is_tensor(pieces[0]):
        return np.concatenate(pieces, axis)
    import torch  # actors do without it

    return torch.cat(list(pieces), axis)


def select(values: Any, chosen: Array) -> Any:
    """`values[chosen]` for flags [time, env] on the host. With a tensor, the host waits for nothing."""
    if not is_tensor(values):
        return values[chosen]
    return rows_of(values) if chosen.all() else take_rows(rows_of(values), np.flatnonzero(chosen))


def take_rows(values: Any, rows: Array) -> Any:
    if not is_tensor(values):
        return values[rows]
    import torch

    return values.index_select(0, torch.from_numpy(rows).to(values.device, non_blocking=True))


def constant(values: Any, like: "torch.Tensor") -> "torch.Tensor":
    """`like.new_tensor(values)`, not to be changed. A device gets it only once, so a graph can hold it."""
    if like.is_cpu:
        return like.new_tensor(values)
    array = np.asarray(values)
    return _uploaded(array.tobytes(), array.dtype, array.shape, like.dtype, like.device)


@functools.cache
def _uploaded(
    data: bytes, given: np.dtype[Any], shape: tuple[int, ...], dtype: "torch.dtype", device: "torch.device"
) -> "torch.Tensor":
    import torch

    return torch.tensor(np.frombuffer(data, given).reshape(shape), dtype=dtype, device="cpu").to(device)


def perturbed(values: Array, rng: np.random.Generator, share: float = 3e-7) -> Array:
    """Adds a relative error of up to `share` to floats. The default changes only their last bits."""
    if values.dtype.kind != "f":
        return values
    return np.asarray(values * (1 + rng.uniform(-share, share, values.shape)), values.dtype)
