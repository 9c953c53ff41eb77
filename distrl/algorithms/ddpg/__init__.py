"""DDPG (Lillicrap et al. 2016), TD3 (Fujimoto et al. 2018) and SAC (Haarnoja et al. 2018)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from distrl.algorithms.ddpg.acting import NOISE, DDPGActing
from distrl.algorithms.ddpg.compatibility import require_fit
from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.interfaces import (
    ActingProtocol,
    Demand,
    Hardware,
    InputBuilderProtocol,
    LearningProtocol,
    Task,
)
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout, Spaces
from distrl.core.specs import Arrays, Column, Columns
from distrl.core.views import View
from distrl.networks.settings import NetworkSettings

if TYPE_CHECKING:
    from torch import nn

_DEFAULT_ENVS = 4
_IMAGE_DEFAULTS = {"replay_size": 100_000, "batch_size": 64, "learning_rate": {"start": 3e-4, "end": 1e-4}}


class DDPG:
    section: ClassVar[str] = "ddpg"
    settings_type: ClassVar[type[Settings]] = DDPGSettings
    is_learner_bound: ClassVar[bool] = True
    searches: ClassVar[bool] = False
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
    _variation: ClassVar[Mapping[str, Any]] = {}
    _is_stochastic: ClassVar[bool] = False

    def __init__(self, settings: DDPGSettings, task: Task) -> None:
        require_fit(type(self).__name__, settings, task, self._is_stochastic)
        self._settings = settings
        self._task = task

    @classmethod
    def defaults(cls, spaces: Spaces, has_images: bool) -> dict[str, Any]:
        return {
            "eval_every": 10_000,
            "network": {"hidden": [256, 256], "activation": "relu"},
            "ddpg": {**cls._variation, **(_IMAGE_DEFAULTS if has_images else {})},
        }

    @classmethod
    def columns(cls, settings: DDPGSettings, actions: ActionLayout, network: NetworkSettings) -> Columns:
        carried = {"noise": Column((actions.continuous,))} if cls.views(settings, network) else {}
        return {"action": actions.column} | carried

    @classmethod
    def views(cls, settings: DDPGSettings, network: NetworkSettings) -> dict[str, View]:
        """As a view, each environment's noise runs on over fragments and starts again with its episode."""
        carries = settings.noise.kind == "ou" and not cls._is_stochastic
        return {NOISE: View(column="noise", shift=-1, use="acting")} if carries else {}

    @staticmethod
    def total_envs(settings: DDPGSettings) -> int:
        return _DEFAULT_ENVS

    @staticmethod
    def derived(settings: DDPGSettings, total_envs: int) -> dict[str, Any]:
        return {}

    def demand(self) -> Demand:
        return Demand(self._settings.rollout_length, fragments=1, max_lag=None)

    def acting(self, rng: np.random.Generator, place: float = 0.0) -> ActingProtocol:
        return DDPGActing(self._settings, self._task, self._is_stochastic, rng, place)

    def exported(self, weights: Arrays) -> "nn.Module":
        from distrl.algorithms.ddpg.network import ExportedDDPG

        return ExportedDDPG(self._settings, self._task, self._is_stochastic, weights)

    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> LearningProtocol:
        from distrl.algorithms.ddpg.learning import DDPGLearning  # actors do without torch

        return DDPGLearning(self._settings, self._task, self._is_stochastic, seed, sight, hardware)


class TD3(DDPG):
    _variation: ClassVar[Mapping[str, Any]] = {
        "critics": 2,
        "policy_delay": 2,
        "target_noise": 0.2,
        "noise": {"kind": "gaussian"},
    }


class SAC(DDPG):
    _variation: ClassVar[Mapping[str, Any]] = {"critics": 2, "saturation_weight": 0.0}
    _is_stochastic: ClassVar[bool] = True
