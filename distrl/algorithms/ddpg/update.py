"""One update of the critics, the policy and their targets, written so that it compiles to one graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.ddpg import loss as losses
from distrl.algorithms.ddpg.network import Critics, KnownModel, PolicyNetwork, Temperature, layer_options
from distrl.algorithms.ddpg.settings import ContinuingSettings, DDPGSettings
from distrl.algorithms.off_policy.algorithm import signal_weights
from distrl.algorithms.off_policy.update import common_unit
from distrl.compute.optimizer import FlatOptimizer
from distrl.core.interfaces import Task
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import WHOLE, Shard
from distrl.core.rewards import RewardScale
from distrl.core.specs import Arrays
from distrl.networks.dense import finish_step
from distrl.networks.encoders import Tensors, mean_auxiliary_loss
from distrl.networks.imitation import squashed_action_loss
from distrl.networks.tower import with_critic_input
from distrl.replay.sampler import Transitions

CRITIC_METRICS = ("critic_loss", "mean_q", "mean_target_q", "auxiliary_loss", "critic_gradient_norm")
POLICY_METRICS = ("policy_loss", "entropy", "policy_gradient_norm")
FEATURE_LAYERS = "encoder.", "memory."  # how the names of their weights begin
_EPSILON = 1e-8  # of Adam
_IMITATION_WEIGHT = 1.0
_CLONING_TAU = 0.05  # values must travel through whole episodes within the few updates of cloning
_SHARED_WEIGHT = 30.0  # of imitation in the critics' loss, when the policy reads their features

T = TypeVar("T")


class DDPGUpdate:
    """Owns the networks and their optimisers. Metrics add up in `critic_totals` and `policy_totals`."""

    def __init__(
        self,
        settings: DDPGSettings,
        task: Task,
        is_stochastic: bool,
        device: torch.device,
        dtype: torch.dtype,
        shard: Shard = WHOLE,
    ) -> None:
        self._settings, self._is_stochastic, self._actions = settings, is_stochastic, task.actions.size
        self._shard = shard
        self._target_entropy = -self._actions if settings.target_entropy is None else settings.target_entropy
        self.noises = 2 if is_stochastic else int(bool(settings.target_noise))  # draws per action value
        options = layer_options(settings, shard)
        self.critics = Critics(settings, task, options, dtype).to(device)
        outputs = self._actions * (1 + is_stochastic)
        self.policy = PolicyNetwork(task, options, self.critics.feature_size, outputs, dtype).to(device)
        self._model = KnownModel(settings.model, task, device) if settings.model else None
        self.optimizers = {
            name: FlatOptimizer(module, settings.max_grad_norm, settings.optimizer, _EPSILON, shard)
            for name, module in (("critics", self.critics), ("policy", self.policy))
        }
        # SAC draws its next action from the policy itself.
        self._targets = {
            name: self.optimizers[name].vector.clone() for name in ("critics", "policy")[: 2 - is_stochastic]
        }
        if is_stochastic:
            self._temperature = Temperature(settings.initial_temperature).to(device)
            self.optimizers["temperature"] = FlatOptimizer(self._temperature, None, epsilon=_EPSILON)
        # 1 until a batch has held a termination. It is a tensor, so that one graph serves before and after.
        has_own_settings = settings.continuing != ContinuingSettings()
        self._is_continuing = torch.ones((), device=device) if has_own_settings else None
        self._entropy_change = torch.tensor(settings.continuing.entropy_change_at(0), device=device)
        self._given_weights = signal_weights(task)
        self._weights = torch.tensor(self._given_weights, device=device)
        self.unit = 1.0  # of the signals' weighted sum, which the policy follows
        self.critic_totals = torch.zeros(len(CRITIC_METRICS), device=device)
        self.policy_totals = torch.zeros(len(POLICY_METRICS), device=device)

    @property
    def temperature(self) -> Tensor:
        return self.optimizers["temperature"].vector.exp()

    @torch.no_grad()
    def __call__(
        self,
        batch: Transitions,
        importance: Tensor | None,
        noise: Tensor | None,
        with_policy: bool,
        imitation: Tensor | None = None,
    ) -> Tensor:
        """Returns each row's absolute TD error. `noise` [batch, self.noises, action] is standard normal."""
        if self._is_continuing is not None:
            self._is_continuing *= self._shard.mean((batch.discount == 0).float().mean()) == 0
        noises = iter(() if noise is None else noise.unbind(1))
        target, kept = self._target(batch, next(noises, None)), dict[str, Tensor]()
        metrics = self._optimize("critics", partial(self._critic_loss, batch, target, importance, kept))
        self.critic_totals += metrics
        if self._settings.centering and importance is None:  # priorities would bias the mean
            named = dict(zip(CRITIC_METRICS, metrics, strict=True))
            self._shift_values(self._settings.centering * (named["mean_target_q"] - named["mean_q"]))
        if with_policy:
            loss = partial(self._policy_loss, batch, kept["features"], next(noises, None), imitation)
            metrics = self._optimize("policy", loss)
            self.policy_totals += metrics
            if self._is_stochastic:
                self.optimizers["temperature"].minimize(partial(self._temperature_loss, metrics[1]))
            for name, vector in self._targets.items():
                vector.lerp_(self.optimizers[name].vector, self._settings.tau)
        return kept["error"]

    @torch.no_grad()
    def clone(self, batch: Transitions, noise: Tensor | None) -> Tensor:
        """The policy imitates the batch, and the critics learn its values. Returns its rows' errors."""
        target, kept = self._target(batch, None if noise is None else noise[:, 0]), dict[str, Tensor]()
        policy = self.optimizers["policy"]

        def imitation_loss(critics_features: Tensor, is_training: bool) -> tuple[Tensor, Tensor]:
            output = self.policy.dense(self._policy_features(batch.inputs, critics_features), is_training)
            errors = squashed_action_loss(output, batch.action)
            kept["error"] = errors.detach()
            return errors.mean(), errors.mean()[None]

        def critic_loss() -> tuple[Tensor, Tensor]:
            loss, metrics = self._critic_loss(batch, target, None, kept)
            if not shares_layers:
                return loss, metrics
            shared = partial(imitation_loss, self.critics.features(batch.inputs), False)
            return loss + _SHARED_WEIGHT * policy.parameters.call(policy.vector, shared)[0], metrics

        layout = self.optimizers["critics"].parameters.layout
        shares_layers = not self.policy.encoder and any(name.startswith(FEATURE_LAYERS) for name in layout)
        self._optimize("critics", critic_loss)
        self._optimize("policy", partial(imitation_loss, kept["features"], True))
        for name, vector in self._targets.items():
            vector.lerp_(self.optimizers[name].vector, max(self._settings.tau, _CLONING_TAU))
        return kept["error"]

    def set_units(self, scales: Sequence[RewardScale]) -> None:
        """Each critic output is in its signal's unit."""
        self.unit, weights = common_unit(self._given_weights, scales)
        for entry, weight in zip(self._weights, weights, strict=True):
            entry.fill_(weight)
        if self._model:
            self._model.unit.fill_(scales[0].unit)

    @torch.no_grad()
    def rescale(self, by_signal: Sequence[float], common: float) -> None:
        """Multiplies the outputs of the critics and their targets, and SAC's temperature by `common`."""
        optimizer = self.optimizers["critics"]
        for vector in (optimizer.vector, self._targets["critics"]):
            optimizer.parameters.call(vector, partial(self.critics.scale_outputs, by_signal))
        if self._is_stochastic:
            self.optimizers["temperature"].vector.add_(math.log(common))

    def realign(self) -> None:
        """Makes the weights equal on all ranks. The targets follow them, so they need no such step."""
        self._shard.ranks.broadcast([optimizer.vector for optimizer in self.optimizers.values()])

    def state(self) -> Arrays:
        state: Arrays = {}
        for name, optimizer in self.optimizers.items():
            target = optimizer.parameters.export(self._targets[name].cpu()) if name in self._targets else {}
            state |= prefixed(name, optimizer.state() | prefixed("target", target))
        if self._is_continuing is not None:
            state["is_continuing"] = np.array(bool(self._is_continuing))
        return state

    def load(self, state: Arrays) -> None:
        if self._is_continuing is not None:
            self._is_continuing.fill_(float(state["is_continuing"]))
        for name, optimizer in self.optimizers.items():
            optimizer.load(section(name, state))
        for name, vector in self._targets.items():
            self.optimizers[name].parameters.restore(vector, section(f"{name}/target", state))

    def _optimize(self, name: str, loss: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        optimizer, module = self.optimizers[name], getattr(self, name)
        metrics = optimizer.minimize(loss)
        if self._settings.normalization == "batch" or self._settings.fixed_norms:
            optimizer.parameters.call(optimizer.vector, partial(finish_step, module))
        return metrics

    def _shift_values(self, amount: Tensor) -> None:
        """Adds `amount` to the weighted sum of the outputs of the critics and their targets."""
        optimizer = self.optimizers["critics"]
        shift = amount * losses.shares(self._weights) * (optimizer.learning_rate > 0)  # 0 freezes the critics
        for vector in (optimizer.vector, self._targets["critics"]):
            optimizer.parameters.call(vector, partial(self.critics.shift_outputs, shift))

    def _with_target(self, name: str, compute: Callable[[], T]) -> T:
        """Calls `compute` with the target weights in the named network. SAC's policy has no target."""
        optimizer = self.optimizers[name]
        return optimizer.parameters.call(self._targets.get(name, optimizer.vector), compute)

    def _target(self, batch: Transitions, noise: Tensor | None) -> Tensor:
        """The critics' target [batch, signal]."""
        settings, inputs = self._settings, batch.inputs if self._model else batch.next_inputs
        critics, policy = partial(self._with_target, "critics"), partial(self._with_target, "policy")
        features = critics(lambda: self.critics.features(inputs))
        action, log_prob, _ = policy(lambda: self._act(self._policy_features(inputs, features), noise, False))
        if settings.target_noise and noise is not None:
            action = losses.smoothed_action(action, noise, settings.target_noise, settings.target_noise_clip)
        values = critics(lambda: self._values(with_critic_input(features, inputs), action))
        value = self._combined(values)
        if log_prob is not None:
            value = losses.soft_value(value, log_prob, self.temperature, self._weights)
        target = value if self._model else losses.td_target(batch.reward, batch.discount, value)
        # Relative value iteration: with the mean taken off, values stay finite even at gamma = 1.
        return target - self._shard.mean(target.mean(0)) if settings.average_reward else target

    def _critic_loss(
        self, batch: Transitions, target: Tensor, importance: Tensor | None, kept: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        features = self.critics.features(batch.inputs)
        state = with_critic_input(features, batch.inputs)
        values = torch.stack(self.critics([state] if self._model else [state, batch.action], True))
        errors = values - target  # [critic, batch, signal]
        loss = losses.critic_loss(errors, importance)
        auxiliary = mean_auxiliary_loss(self.critics.encoder, features, batch.inputs)
        kept |= {"features": features.detach(), "error": errors.detach().abs().sum(2).mean(0)}
        means = [(one * self._weights).sum(-1).mean() for one in (values, target)]
        return loss + auxiliary, torch.stack([loss, *means, auxiliary])

    def _policy_loss(
        self, batch: Transitions, critics_features: Tensor, noise: Tensor | None, imitation: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inputs = batch.inputs
        features, critics = self._policy_features(inputs, critics_features), self.optimizers["critics"]
        action, log_prob, output = self._act(features, noise, True)
        count = None if self._is_stochastic else 1  # TD3's policy follows its first critic alone
        values = critics.parameters.call(
            critics.vector, lambda: self._values(with_critic_input(critics_features, inputs), action, count)
        )
        value = self._combined(values)
        if log_prob is None:
            loss, entropy = losses.policy_loss(value, self._weights), output.new_zeros(())
        else:
            loss, entropy = losses.soft_policy_loss(value, self._weights, log_prob, self.temperature[0])
        total = loss + mean_auxiliary_loss(self.policy.encoder, features, inputs)
        if imitation is not None:  # in proportion to the values, as in TD3+BC (Fujimoto and Gu 2021)
            size = values[0].detach().abs().mean() * _IMITATION_WEIGHT
            total = total + size * (squashed_action_loss(output, batch.action) * imitation).mean()
        if self._settings.saturation_weight:
            penalty = losses.saturation_penalty(output[:, : self._actions])
            total = total + self._settings.saturation_weight * penalty
        return total, torch.stack([loss, entropy])

    def _temperature_loss(self, entropy: Tensor) -> tuple[Tensor, Tensor]:
        target: Tensor | float = self._target_entropy
        if self._is_continuing is not None:
            target += self._is_continuing * self._entropy_change * self._actions
        loss = losses.temperature_loss(self._temperature.log, entropy, target)
        return loss[0], loss

    def _combined(self, values: list[Tensor]) -> Tensor:
        if self._is_continuing is None:
            return losses.min_q(values, self._weights)
        pessimism = 1 + self._is_continuing * (self._settings.continuing.pessimism - 1)
        return losses.combined_q(values, self._weights, pessimism)

    def _policy_features(self, inputs: Tensors, critics_features: Tensor) -> Tensor:
        return self.policy.encoder(inputs) if self.policy.encoder else critics_features

    def _act(
        self, features: Tensor, noise: Tensor | None, is_training: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The action, its log-density if it was drawn, and the network's output."""
        output = self.policy.dense(features, is_training)
        if not self._is_stochastic:
            return output.tanh(), None, output
        assert noise is not None
        return *losses.squashed_sample(output, noise), output

    def _values(self, features: Tensor, action: Tensor, count: int | None = None) -> list[Tensor]:
        """Not in training mode, where batch normalisation would cancel what the actions have in common."""
        if self._model:
            return self._model(features, action, lambda following: self.critics([following], False, count))
        values: list[Tensor] = self.critics([features, action], False, count)
        return values
