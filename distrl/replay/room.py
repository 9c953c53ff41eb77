"""Checks whether a replay buffer fits in the memory of the device or the host."""

import torch

from distrl.core.errors import InputError
from distrl.core.interfaces import InputBuilderProtocol
from distrl.core.machine import usable_memory
from distrl.core.specs import ArraySpec

_HOST_SHARE = 0.75  # of the machine's memory
_DEVICE_SHARE = 0.5  # of what is free on a GPU
HOST = torch.device("cpu")


def stored_observations(builder: InputBuilderProtocol) -> dict[str, ArraySpec]:
    return {name: column.spec for name, column in builder.stored.items()}


def fits_device(size: int, builder: InputBuilderProtocol, device: torch.device) -> bool:
    """Also False if a user's connector learns: it runs on the host, so every batch would be read back."""
    if device.type in ("cpu", "mps") or builder.scalings() is None:  # mps lacks float64, and shares memory
        return False
    return device.type != "cuda" or size <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]


def require_host_room(rows: int, key: str, bytes_each: int, copies: int) -> None:
    """`key` is the config key that sets `rows`. The host holds `copies` buffers, one for each local rank."""
    on_host, shared = bytes_each * copies, f" for {copies} ranks" if copies > 1 else ""
    if (memory := usable_memory()) and rows * on_host > _HOST_SHARE * memory:
        raise InputError(
            f"A replay of {rows:,} observations takes {rows * on_host / 2**30:,.1f} GiB{shared}, and the "
            f"learner has {memory / 2**30:,.1f} GiB of memory in all. Set {key} to "
            f"{int(_HOST_SHARE * memory / on_host)} or less."
        )
