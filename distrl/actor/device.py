"""The device that an actor's policy runs on."""

from distrl.config.schema import Config


def acting_device(config: Config) -> str:
    """An actor's. One that computes in NumPy, or on the CPU, need not import torch for this."""
    if config.actor_device == "cpu" or config.network.encoder == "none":
        return "cpu"
    from distrl.compute.device import choose_device

    return choose_device(config.actor_device, "actor_device")
