"""Finds room for the replay and the update."""

import torch

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.errors import InputError
from distrl.core.interfaces import Sight, Task
from distrl.core.memory import usable_memory
from distrl.core.specs import ArraySpec, signal_column
from distrl.networks.shapes import dense_weights
from distrl.replay.reading import viewed_steps
from distrl.replay.ring import LINKS, Ring, row_bytes

_HOST_SHARE = 0.75  # of the machine's memory
_DEVICE_SHARE = 0.5  # of what is free on a GPU
_WEIGHT_COPIES = 5  # themselves, their targets, their gradient and Adam's moments
_PRIORITY_BYTES = 32  # for each row, at most


def allocate_ring(settings: DDPGSettings, task: Task, sight: Sight, device: torch.device) -> Ring:
    observations = {name: column.spec for name, column in sight.stored.items()}
    rewards = {signal_column(name): ArraySpec((), "float32") for name in task.signals}
    steps = {"action": task.actions.column.spec, **rewards, **viewed_steps(sight)}
    rows, large = settings.replay_size, row_bytes(observations)
    fits = device.type == "cuda" and rows * large <= _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
    on_host = row_bytes(steps, LINKS) + _PRIORITY_BYTES * settings.prioritized + (0 if fits else large)
    if (memory := usable_memory()) and rows * on_host > _HOST_SHARE * memory:
        raise InputError(
            f"A replay of {rows:,} observations takes {rows * on_host / 2**30:,.1f} GiB, and the learner has "
            f"{memory / 2**30:,.1f} GiB of memory in all. Set ddpg.replay_size to "
            f"{int(_HOST_SHARE * memory / on_host)} or less."
        )
    return Ring(rows, observations, steps, device if fits else torch.device("cpu"))


def require_room_to_update(settings: DDPGSettings, task: Task) -> None:
    """By a low estimate, of the dense layers alone. A GPU says by itself when it is full."""
    networks, inputs = settings.critics + 1, sum(column.size for column in task.inputs.training.values())
    weights = networks * dense_weights(task.network, task.inputs.acting, task.actions.size)
    size = 4 * (
        _WEIGHT_COPIES * weights + 2 * settings.batch_size * (inputs + networks * sum(task.network.hidden))
    )
    if (memory := usable_memory()) and size > memory:
        raise InputError(
            f"An update would take over {size / 2**30:,.1f} GiB, and the learner has {memory / 2**30:,.1f} "
            "GiB of memory in all. Lower ddpg.batch_size, ddpg.critics or network.hidden."
        )
