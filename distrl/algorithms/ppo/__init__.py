"""Proximal policy optimisation (Schulman et al. 2017)."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from distrl.algorithms.base import BaseAlgorithm
from distrl.algorithms.ppo.acting import PPOActing, recurrent_towers
from distrl.algorithms.ppo.settings import PPOSettings
from distrl.core.interfaces import Demand, Hardware, LearningProtocol
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout, Spaces
from distrl.core.specs import Arrays, Column, Columns
from distrl.core.views import View
from distrl.exploration.correlated import correlation_of
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import CONTINUES, LAST_ACTION, MEMORY

if TYPE_CHECKING:
    import torch
    from torch import nn

    from distrl.algorithms.ppo.network import PPOTensorActing

log = logging.getLogger(__name__)

_DEFAULT_ENVS = 16
_BATCHED_LENGTH, _BATCHED_MINIBATCHES = 24, 4
_IMAGE_DEFAULTS = {"epochs": 4, "learning_rate": {"start": 5e-4, "end": 5e-5}, "value_weight": 0.5}


class PPO(BaseAlgorithm):
    section = "ppo"
    settings_type: ClassVar[type[Settings]] = PPOSettings
    critic_prefixes = ("weights/critic.", "constants/critic.", "returns/", "scales/")
    metrics: ClassVar[Mapping[str, str]] = {
        "policy_loss": "Clipped surrogate loss.",
        "value_loss": "Half the critic's squared error, in normalised returns, summed over the signals.",
        "auxiliary_loss": "The loss that the user's encoder adds.",
        "entropy": "Entropy of the policy, in nats.",
        "kl": "KL divergence from the policy at the start of the update, over the last epoch.",
        "clip_fraction": "Share of samples whose probability ratio left the clip range.",
        "gradient_norm": "Norm of the gradient before clipping.",
        "behavior_kl": "KL divergence from the policy that acted to the learner's. Zero without lag.",
        "explained_variance": "Share of the variance of returns that the critic predicts.",
        "signal_explained_variance/signal": "The same for each reward signal, if there are several.",
        "epochs": "Epochs run before the KL stop.",
        "learning_rate": "Current learning rate.",
        "clip_range": "Current clip range.",
        "entropy_weight": "Current weight of the entropy bonus.",
        "native_step": "1 when the gradient step runs as native code or as a CUDA graph.",
    }

    @staticmethod
    def defaults(spaces: Spaces, has_images: bool) -> dict[str, Any]:
        discrete = {"gae_lambda": 0.97, "entropy_weight": 0.01} if spaces.layout.branches else {}
        return {"ppo": discrete | (_IMAGE_DEFAULTS if has_images else {})}

    @staticmethod
    def columns(settings: PPOSettings, actions: ActionLayout, network: NetworkSettings) -> Columns:
        state = 2 * network.memory * recurrent_towers(network)
        memory = {"memory": Column((state,))} if state else {}
        return {"action": actions.column, "log_prob": Column(())} | memory

    @staticmethod
    def views(settings: PPOSettings, network: NetworkSettings) -> dict[str, View]:
        """With memory, the last recurrent state and action. Both are zero at an episode's first step."""
        if not network.memory:
            return {}
        return {
            MEMORY: View(column="memory", shift=-1),
            LAST_ACTION: View(column="action", shift=-1),
            CONTINUES: View(column="valid", shift=-1, use="training"),
        }

    @staticmethod
    def total_envs(settings: PPOSettings) -> int:
        if not settings.batch_size:
            return _DEFAULT_ENVS
        return max(1, settings.batch_size // settings.rollout_length)

    @staticmethod
    def batched_defaults(total_envs: int) -> dict[str, Any]:
        minibatch = total_envs * _BATCHED_LENGTH // _BATCHED_MINIBATCHES
        return {
            "rollout_length": _BATCHED_LENGTH,
            "minibatch_size": minibatch,
            "epochs": 5,
            "desired_kl": 0.01,
            "clip_critic_apart": True,
        }

    @staticmethod
    def derived(settings: PPOSettings, total_envs: int) -> dict[str, Any]:
        return {"batch_size": total_envs * settings.rollout_length}

    def demand(self) -> Demand:
        length = self._settings.rollout_length
        fragments = round((self._settings.batch_size or 0) / (length * self._task.envs_per_actor))
        return Demand(length, max(1, fragments), self._settings.max_lag)

    def noise_correlation(self, version: int) -> float:
        settings, demand = self._settings, self.demand()
        steps = version * demand.fragments * demand.fragment_length * self._task.envs_per_actor
        time = settings.correlation_time * (1 - steps / settings.correlated_steps)
        return correlation_of(time) if self._task.actions.continuous else 0.0

    def acting(self, rng: np.random.Generator, place: float = 0.0) -> PPOActing:
        return PPOActing(self._task, rng)

    def tensor_acting(self, device: "torch.device", place: float) -> "PPOTensorActing":
        from distrl.algorithms.ppo.network import PPOTensorActing

        return PPOTensorActing(self._task, device)

    def exported(self, weights: Arrays) -> "nn.Module":
        from distrl.algorithms.ppo.network import ExportedPPO

        return ExportedPPO(self._task, weights)

    def module(self, weights: Arrays, critic: Arrays) -> "nn.Module":
        from distrl.algorithms.ppo.module import PPOModule

        return PPOModule(self._task, weights, critic)

    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> LearningProtocol:
        from distrl.algorithms.ppo.learning import PPOLearning  # imports torch

        envs = self.demand().fragments * self._task.envs_per_actor
        if (rows := envs * self._settings.rollout_length) != self._settings.batch_size:
            log.warning(
                "A batch is made of whole fragments, so it has %d steps, not the %s of ppo.batch_size. To "
                "keep that size, make it a multiple of envs_per_actor times ppo.rollout_length.",
                *(rows, self._settings.batch_size),
            )
        return PPOLearning(self._settings, self._task, envs, seed, sight, hardware)
