"""The policy and the critics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.interfaces import Task
from distrl.core.specs import Arrays
from distrl.networks.dense import Dense, Layer, LayerOptions
from distrl.networks.encoders import Tensors, build_encoder
from distrl.networks.tower import loaded_policy

# Smaller than PPO's: values are not normalised, and start near zero.
_HIDDEN_GAIN, _POLICY_GAIN, _CRITIC_GAIN = 1.0, 0.01, 0.1


class Critic(nn.Module):
    """Features [batch, feature] and actions [batch, action] -> [batch, signal]. With a model, no actions."""

    def __init__(self, features: int, settings: DDPGSettings, task: Task, options: LayerOptions) -> None:
        super().__init__()
        actions, hidden = 0 if settings.model else task.actions.size, task.network.hidden
        self.towers = nn.ModuleList()
        sizes = (features + actions, *hidden)
        if settings.critic_towers:
            self.towers.extend(
                Layer(size, hidden[0], task.network, options, _HIDDEN_GAIN) for size in (features, actions)
            )
            sizes = (2 * hidden[0], *hidden[1:])
        gains = _HIDDEN_GAIN, _CRITIC_GAIN
        self.dense = Dense(
            (*sizes, len(task.signals)), task.network, options, gains, settings.critic_weight_norm
        )

    def forward(self, parts: list[Tensor], is_training: bool) -> Tensor:
        if self.towers:
            parts = [tower(part, is_training) for tower, part in zip(self.towers, parts, strict=True)]
        values: Tensor = self.dense(torch.cat(parts, 1) if len(parts) > 1 else parts[0], is_training)
        return values


class Critics(nn.Module):
    """They share one encoder."""

    def __init__(self, settings: DDPGSettings, task: Task, options: LayerOptions, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = build_encoder(task.inputs, task.network, dtype)
        self.each = nn.ModuleList(
            Critic(self.encoder.size, settings, task, options) for _ in range(settings.critics)
        )

    def forward(self, parts: list[Tensor], is_training: bool, count: int | None = None) -> list[Tensor]:
        """The values [batch, signal] from each of the first `count` critics."""
        return [critic(parts, is_training) for critic in list(self.each)[:count]]

    def scale_outputs(self, by_signal: Sequence[float]) -> None:
        for critic in self.each:
            assert isinstance(critic, Critic)
            critic.dense.scale_outputs(by_signal)


class PolicyNetwork(nn.Module):
    """With `network.shared` it takes the critics' features, which only their loss trains."""

    def __init__(
        self, task: Task, options: LayerOptions, features: int, outputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        is_shared = task.network.shared or task.network.encoder == "none"
        self.encoder = None if is_shared else build_encoder(task.inputs, task.network, dtype)
        sizes = (features, *task.network.hidden, outputs)
        self.dense = Dense(sizes, task.network, options, (_HIDDEN_GAIN, _POLICY_GAIN))


class ExportedDDPG(nn.Module):
    """The noise-free action, from the weights in the plain form that actors get."""

    def __init__(self, settings: DDPGSettings, task: Task, is_stochastic: bool, weights: Arrays) -> None:
        super().__init__()
        self._size = task.actions.size
        outputs, layer_norm = self._size * (1 + is_stochastic), settings.normalization == "layer"
        self.policy = loaded_policy(weights, task.inputs, outputs, task.network, layer_norm)

    def forward(self, inputs: Tensors) -> Tensors:
        return {"action": self.policy.step(inputs)[0][:, : self._size].tanh()}


class Temperature(nn.Module):
    def __init__(self, value: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor([value]).log())
