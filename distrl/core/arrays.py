"""Operations on a fragment's columns, which are tensors if an actor in the learner's process made them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.core.specs import Array, rows_of


def is_tensor(values: object) -> bool:
    return not isinstance(values, np.ndarray)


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
