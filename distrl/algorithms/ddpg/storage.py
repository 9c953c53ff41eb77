"""Finds room for the replay and the update."""

import torch

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.errors import InputError
from distrl.core.interfaces import Sight, Task
from distrl.core.memory import usable_memory
from distrl.core.specs import ArraySpec, signal_column
from distrl.networks.shapes import dense_weights
from distrl.replay.buffer import ReplayBuffer
from distrl.replay.reading import viewed_steps
from distrl.replay.room import allocate_buffer

_WEIGHT_COPIES = 5  # themselves, their targets, their gradient and Adam's moments
_PRIORITY_BYTES = 32  # for each row, at most


def allocate_replay(
    settings: DDPGSettings, task: Task, sight: Sight, device: torch.device, copies: int
) -> ReplayBuffer:
    rewards = {signal_column(name): ArraySpec((), "float32") for name in task.signals}
    steps = {"action": task.actions.column.spec, **rewards, **viewed_steps(sight)}
    extra_bytes = _PRIORITY_BYTES * settings.prioritized
    return allocate_buffer(
        settings.replay_size, "ddpg.replay_size", sight, steps, device, extra_bytes, copies
    )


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
