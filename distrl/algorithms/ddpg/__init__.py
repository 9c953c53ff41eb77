"""DDPG (Lillicrap et al. 2016), TD3 (Fujimoto et al. 2018) and SAC (Haarnoja et al. 2018)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from distrl.algorithms.ddpg.acting import OU_NOISE, DDPGActing
from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.algorithms.off_policy.algorithm import OffPolicyAlgorithm
from distrl.algorithms.off_policy.memory import memory_columns, memory_views, require_usable_memory
from distrl.algorithms.off_policy.settings import require_usable_replay
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware, LearningProtocol, Task
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.settings import Settings, first_changed
from distrl.core.spaces import LARGEST_REAL_BOUND, ActionLayout, Spaces
from distrl.core.specs import Arrays, Column, Columns
from distrl.core.views import View
from distrl.exploration.correlated import correlation_of
from distrl.exploration.noise import NoiseSettings
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import critic_size

if TYPE_CHECKING:
    import torch
    from torch import nn

    from distrl.algorithms.ddpg.network import DDPGTensorActing

_DEFAULT_ENVS = 4
_SAC_KEYS = "initial_temperature", "target_entropy", "correlation_time", "continuing"
_IMAGE_DEFAULTS = {"replay_size": 100_000, "batch_size": 64, "learning_rate": {"start": 3e-4, "end": 1e-4}}


class DDPG(OffPolicyAlgorithm):
    section = "ddpg"
    settings_type: ClassVar[type[Settings]] = DDPGSettings
    _updates_per_batched_step = 4
    # `init_from` also needs the policy as it was trained, since the published one is folded.
    critic_prefixes = (
        *("critics/weights/", "critics/constants/", "policy/weights/", "policy/constants/"),
        *("temperature/weights/", "scales/", "began_trained"),
    )
    metrics: ClassVar[Mapping[str, str]] = {
        "policy_loss": "Minus the critic's value of the policy's action, less its entropy bonus.",
        "critic_loss": "The critics' mean squared error in their units, summed over the signals.",
        "auxiliary_loss": "The loss that the user's encoder adds.",
        "policy_gradient_norm": "Norm of the policy's gradient before clipping.",
        "critic_gradient_norm": "Norm of the critics' gradient before clipping.",
        "mean_q": "Mean value that the critics give the drawn steps.",
        "mean_target_q": "Mean of the targets that they are trained towards.",
        "noise_scale": "The exploration noise's current sigma, on the first actor.",
        "entropy": "Entropy of SAC's policy, in nats.",
        "temperature": "SAC's weight on entropy.",
        "replay_size": "Observations in the replay.",
        "replay_fill": "Share of the replay that is in use.",
        "learning_rate": "The policy's current learning rate.",
        "native_step": "1 when the gradient step runs as native code or as a CUDA graph.",
    }
    _own_defaults: ClassVar[Mapping[str, Any]] = {}  # the defaults in which TD3 or SAC differs from DDPG
    _is_stochastic: ClassVar[bool] = False

    def __init__(self, settings: DDPGSettings, task: Task) -> None:
        _require_supported(type(self).__name__, settings, task, self._is_stochastic)
        super().__init__(settings, task)

    @classmethod
    def defaults(cls, spaces: Spaces, has_images: bool) -> dict[str, Any]:
        return {
            "eval_every": 10_000,
            "network": {"hidden": [256, 256], "activation": "relu"},
            "ddpg": {**cls._own_defaults, **(_IMAGE_DEFAULTS if has_images else {})},
        }

    @classmethod
    def columns(cls, settings: DDPGSettings, actions: ActionLayout, network: NetworkSettings) -> Columns:
        carried = {"noise": Column((actions.continuous,))} if OU_NOISE in cls.views(settings, network) else {}
        return {"action": actions.column} | carried | memory_columns(network)

    @staticmethod
    def views(settings: DDPGSettings, network: NetworkSettings) -> dict[str, View]:
        """Carrying OU noise in a view lets it continue across fragments and restart with each episode."""
        noise = (
            {OU_NOISE: View(column="noise", shift=-1, use="acting")} if settings.noise.kind == "ou" else {}
        )
        return noise | memory_views(network)

    @staticmethod
    def total_envs(settings: DDPGSettings) -> int:
        return _DEFAULT_ENVS

    def acting(self, rng: np.random.Generator, place: float = 0.0) -> DDPGActing:
        return DDPGActing(self._settings, self._task, self._is_stochastic, rng, place)

    def tensor_acting(self, device: "torch.device", place: float) -> "DDPGTensorActing":
        from distrl.algorithms.ddpg.network import DDPGTensorActing

        return DDPGTensorActing(self._settings, self._task, self._is_stochastic, device, place)

    def exported(self, weights: Arrays) -> "nn.Module":
        from distrl.algorithms.ddpg.network import ExportedDDPG

        return ExportedDDPG(self._settings, self._task, self._is_stochastic, weights)

    def module(self, weights: Arrays, critic: Arrays) -> "nn.Module":
        from distrl.algorithms.ddpg.module import DDPGModule

        return DDPGModule(self._settings, self._task, self._is_stochastic, weights, critic)

    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> LearningProtocol:
        from distrl.algorithms.ddpg.learning import DDPGLearning  # imports torch

        return DDPGLearning(self._settings, self._task, self._is_stochastic, seed, sight, hardware)


class TD3(DDPG):
    _own_defaults: ClassVar[Mapping[str, Any]] = {
        "critics": 2,
        "policy_delay": 2,
        "target_noise": 0.2,
        "noise": {"kind": "gaussian"},
    }


class SAC(DDPG):
    _own_defaults: ClassVar[Mapping[str, Any]] = {"critics": 2, "saturation_weight": 0.0}
    _is_stochastic = True

    @staticmethod
    def views(settings: DDPGSettings, network: NetworkSettings) -> dict[str, View]:
        return memory_views(network)

    def noise_correlation(self, version: int) -> float:
        return correlation_of(self._settings.correlation_time)


def _require_supported(name: str, settings: DDPGSettings, task: Task, is_stochastic: bool) -> None:
    bounds, network = list(zip(task.actions.low, task.actions.high, strict=True)), task.network
    if task.actions.branches:
        others = "algorithm=ppo" if task.actions.continuous else "algorithm=ppo or algorithm=dqn"
        raise InputError(
            f"{name} needs continuous actions, and this environment has discrete ones. Use {others}."
        )
    for index, (low, high) in enumerate(bounds):
        if max(-low, high) >= LARGEST_REAL_BOUND:
            raise InputError(
                f"{name} needs bounds on every action, and action {index} runs from {low:g} to {high:g}. "
                "Give the action space finite bounds (for a batched simulator, its single_action_space), or "
                "use algorithm=ppo."
            )
    if not task.rescales_actions and any(pair != (-1, 1) for pair in bounds):
        raise InputError(
            f"{name} acts between -1 and 1, and the bounds are others. Set rescale_actions=true."
        )
    require_usable_memory("ddpg", settings, network)
    if settings.relu_bias and network.activation != "relu":
        raise InputError(f"ddpg.relu_bias needs network.activation=relu, not {network.activation}.")
    if settings.critic_towers and len(network.widths(is_critic=True)) < 2:
        key = "hidden" if network.critic_hidden is None else "critic_hidden"
        raise InputError(
            f"ddpg.critic_towers needs two or more sizes in network.{key}: the towers, then their join."
        )
    if settings.normalization == "batch" and settings.batch_size < 2:
        raise InputError(
            "ddpg.normalization=batch needs a ddpg.batch_size of 2 or more. Raise it, or use layer."
        )
    if is_stochastic and settings.noise != NoiseSettings():
        raise InputError("SAC explores with its own policy. Remove ddpg.noise, or use algorithm=td3.")
    _refuse_unused_keys(name, settings, is_stochastic)
    require_usable_replay("ddpg", settings, task.envs_per_actor)
    if settings.model:
        _require_model_support(settings, task, is_stochastic)


def _refuse_unused_keys(name: str, settings: DDPGSettings, is_stochastic: bool) -> None:
    if key := first_changed(settings, ("target_noise",) if is_stochastic else _SAC_KEYS):
        other = "td3" if is_stochastic else "sac"
        raise InputError(f"{name} has no use for ddpg.{key}. Remove it, or use algorithm={other}.")
    if settings.noise.kind == "gaussian" and (key := first_changed(settings.noise, ("theta", "dt", "start"))):
        raise InputError(f"Gaussian noise has no {key}. Remove ddpg.noise.{key}, or set ddpg.noise.kind=ou.")


def _require_model_support(settings: DDPGSettings, task: Task, is_stochastic: bool) -> None:
    obstacles = {
        "critic_keys": critic_size(task.inputs),
        "connectors, views or normalize_observations=true": not task.has_raw_vector_input,
        "further reward signals": len(task.signals) > 1,
        "network.memory": task.network.memory,
        "a network.encoder": task.network.encoder != "none",
        "ddpg.n_step above 1": settings.n_step > 1,
        "ddpg.critic_towers": settings.critic_towers,
        "algorithm=sac": is_stochastic,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise InputError(f"ddpg.model does not work with {obstacle}. Do without one of the two.")
