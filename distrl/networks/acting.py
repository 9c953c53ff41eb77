"""Chooses the form in which an acting half runs its network."""

from distrl.core.interfaces import Task
from distrl.networks.forward import Forward, SideBySide, TowerShape
from distrl.networks.numpy_tower import NumpyTower


def acting_tower(
    task: Task, outputs: int, critic: TowerShape | None = None, layer_norm: bool = False
) -> Forward:
    """The policy's tower, and a `critic` beside it if the actors need one."""
    shapes, settings = [TowerShape(task.inputs, outputs), *([critic] if critic else [])], task.network
    towers: list[Forward]
    if task.acting_device == "cpu" and settings.encoder == "none":
        towers = [NumpyTower(*shape, settings, layer_norm) for shape in shapes]
    else:
        import torch  # takes a second and much memory, which an actor in NumPy is spared

        from distrl.networks.cpu_tower import CpuTower
        from distrl.networks.device_towers import DeviceTowers
        from distrl.networks.tower import acting_dtype, frozen_tower

        device = torch.device(task.acting_device)
        dtype = acting_dtype(task.acting_precision, device)
        modules = [frozen_tower(*shape, settings, layer_norm, dtype) for shape in shapes]
        if device.type != "cpu":
            return DeviceTowers(modules, device, task.acting_mode)
        towers = [CpuTower(module) for module in modules]
    return SideBySide(*towers) if critic else towers[0]
