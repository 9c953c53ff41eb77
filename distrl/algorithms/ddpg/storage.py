"""Finds room for the replay and the update."""

import torch

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware, InputBuilderProtocol, Task
from distrl.core.machine import usable_memory
from distrl.core.specs import ArraySpec, signal_column
from distrl.networks.shapes import dense_weights
from distrl.replay.buffer import LINKS, ReplayBuffer, row_bytes
from distrl.replay.reading import viewed_steps
from distrl.replay.room import HOST, fits_device, require_host_room, stored_observations

_WEIGHT_COPIES = 5  # themselves, their targets, their gradient and Adam's moments
_PRIORITY_BYTES = 9  # for each row, at most


def allocate_replay(
    settings: DDPGSettings, task: Task, sight: InputBuilderProtocol, hardware: Hardware
) -> ReplayBuffer:
    """All of it lies on the learner's device if it fits there on every rank, and else on the host."""
    rewards = {signal_column(name): ArraySpec((), "float32") for name in task.signals}
    steps = {"action": task.actions.column.spec, **rewards, **viewed_steps(sight)}
    observations, device = stored_observations(sight), torch.device(hardware.device)
    rows, each = settings.replay_size, row_bytes(observations, steps, LINKS)
    each += _PRIORITY_BYTES * settings.prioritized
    if not all(fits for (fits,) in hardware.ranks.poll(fits_device(rows * each, sight, device))):
        require_host_room(rows, "ddpg.replay_size", each, hardware.local_ranks)
        device = HOST
    return ReplayBuffer(rows, observations, steps, device)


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
