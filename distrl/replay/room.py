"""Finds room for a ring."""

from collections.abc import Mapping

import torch

from distrl.core.errors import InputError
from distrl.core.interfaces import Sight
from distrl.core.memory import usable_memory
from distrl.core.specs import ArraySpec
from distrl.replay.buffer import LINKS, ReplayBuffer, row_bytes

_HOST_SHARE = 0.75  # of the machine's memory
_DEVICE_SHARE = 0.5  # of what is free on a GPU


def allocate_buffer(
    rows: int,
    key: str,
    sight: Sight,
    steps: Mapping[str, ArraySpec],
    device: torch.device,
    extra_bytes: int = 0,
    copies: int = 1,
) -> ReplayBuffer:
    """`key` sets `rows` in a config. `extra_bytes` are what the caller keeps beside each row.

    This host's memory must hold `copies` such rings, one for each of its learner ranks.
    """
    observations = {name: column.spec for name, column in sight.stored.items()}
    large = row_bytes(observations)
    fits = device.type == "cuda" and rows * large <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
    on_host = row_bytes(steps, LINKS) + extra_bytes + (0 if fits else large)
    on_host, shared = on_host * copies, f" for {copies} ranks" if copies > 1 else ""
    if (memory := usable_memory()) and rows * on_host > _HOST_SHARE * memory:
        raise InputError(
            f"A replay of {rows:,} observations takes {rows * on_host / 2**30:,.1f} GiB{shared}, and the "
            f"learner has {memory / 2**30:,.1f} GiB of memory in all. Set {key} to "
            f"{int(_HOST_SHARE * memory / on_host)} or less."
        )
    return ReplayBuffer(rows, observations, steps, device if fits else torch.device("cpu"))
