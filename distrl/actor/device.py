"""Chooses the device that an actor's policy runs on."""

from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.core.spaces import Spaces
from distrl.networks.shapes import dense_weights

# Weights times rows. One core takes about half a millisecond for so many, which is several trips to a GPU.
_MIN_GPU_PRODUCTS = 1 << 24


def acting_device(config: Config, spaces: Spaces) -> str:
    """Returns the device for an actor's policy. Choosing the CPU does not import torch."""
    if config.actor_device == "cpu" or (config.actor_device == "auto" and not _is_gpu_faster(config, spaces)):
        return "cpu"
    from distrl.compute.device import choose_device

    return choose_device(config.actor_device, "actor_device")


def _is_gpu_faster(config: Config, spaces: Spaces) -> bool:
    if config.deterministic:  # a run that must repeat cannot depend on the machine
        return False
    if config.network.encoder != "none":
        return True
    inputs = AgentSpec(config, spaces, 1).views.inputs.acting
    rows = config.envs_per_actor * spaces.slots_per_env
    return rows * dense_weights(config.network, inputs, spaces.layout.size) >= _MIN_GPU_PRODUCTS
