"""The networks of DDPG, TD3 and SAC, and the environment's model that a critic can look through."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from distrl.algorithms.ddpg.acting import OU_NOISE
from distrl.algorithms.ddpg.loss import squashed_sample
from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.errors import InputError, blame
from distrl.core.imports import import_class
from distrl.core.interfaces import Task
from distrl.core.ranks import WHOLE, Shard
from distrl.core.signatures import require_matching_arguments
from distrl.core.specs import Arrays
from distrl.exploration import correlated
from distrl.exploration.noise import ornstein_uhlenbeck_moments
from distrl.networks.dense import Dense, Layer, LayerOptions
from distrl.networks.encoders import Tensors, build_encoder
from distrl.networks.memory import build_memory, features_with_memory
from distrl.networks.shapes import critic_size
from distrl.networks.tower import acting_dtype, copy_weights, frozen_tower, loaded_policy

# Initial weights are smaller than PPO's: values are not normalised, and start near zero.
_HIDDEN_GAIN, _POLICY_GAIN, _CRITIC_GAIN = 1.0, 0.01, 0.1
_TRIAL_ROWS = 3


def layer_options(settings: DDPGSettings, shard: Shard = WHOLE) -> LayerOptions:
    return LayerOptions(
        settings.normalization, settings.dropout, settings.relu_bias, settings.fixed_norms, shard
    )


class Critic(nn.Module):
    """Features [batch, feature] and actions [batch, action] -> [batch, signal]. With a model, no actions."""

    def __init__(self, features: int, settings: DDPGSettings, task: Task, options: LayerOptions) -> None:
        super().__init__()
        actions, hidden = 0 if settings.model else task.actions.size, task.network.widths(is_critic=True)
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
        self._gain, self._action_gain = settings.critic_gain, settings.action_gain if actions else 1

    def forward(self, parts: list[Tensor], is_training: bool) -> Tensor:
        if self._action_gain != 1:
            parts = [parts[0], parts[1] * self._action_gain]
        if self.towers:
            parts = [tower(part, is_training) for tower, part in zip(self.towers, parts, strict=True)]
        values: Tensor = self.dense(torch.cat(parts, 1) if len(parts) > 1 else parts[0], is_training)
        return values if self._gain == 1 else values * self._gain

    def shift_outputs(self, by_signal: Tensor) -> None:
        self.dense.last.bias.add_(by_signal / self._gain)


class Critics(nn.Module):
    """All the critics, which share one encoder and one memory."""

    def __init__(self, settings: DDPGSettings, task: Task, options: LayerOptions, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = build_encoder(task.inputs, task.network, dtype)
        self.memory = build_memory(self.encoder.size, task.inputs, task.network)
        self.feature_size = self.encoder.size + task.network.memory
        features = self.feature_size + critic_size(task.inputs)
        self.each = nn.ModuleList(Critic(features, settings, task, options) for _ in range(settings.critics))

    def features(self, inputs: Tensors) -> Tensor:
        return features_with_memory(self.encoder, self.memory, inputs)

    def forward(self, parts: list[Tensor], is_training: bool, count: int | None = None) -> list[Tensor]:
        """The values [batch, signal] from each of the first `count` critics."""
        return [critic(parts, is_training) for critic in list(self.each)[:count]]

    def scale_outputs(self, by_signal: Sequence[float]) -> None:
        for critic in self.each:
            assert isinstance(critic, Critic)
            critic.dense.scale_outputs(by_signal)

    def shift_outputs(self, by_signal: Tensor) -> None:
        for critic in self.each:
            assert isinstance(critic, Critic)
            critic.shift_outputs(by_signal)


class PolicyNetwork(nn.Module):
    """With `network.shared` or memory it takes the critics' features, which only their loss trains."""

    def __init__(
        self, task: Task, options: LayerOptions, features: int, outputs: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        is_shared = task.network.shared or task.network.memory or task.network.encoder == "none"
        self.encoder = None if is_shared else build_encoder(task.inputs, task.network, dtype)
        sizes = (features, *task.network.hidden, outputs)
        self.dense = Dense(sizes, task.network, options, (_HIDDEN_GAIN, _POLICY_GAIN))


class DDPGTensorActing:
    """`DDPGActing.explore` on the learner's device, where the noise's scale and the warm-up are tensors."""

    def __init__(
        self, settings: DDPGSettings, task: Task, is_stochastic: bool, device: torch.device, place: float
    ) -> None:
        self._noise, self._is_stochastic = settings.noise, is_stochastic
        self._sigma_factor = settings.noise.ladder_factor(place)
        outputs, layer_norm = task.actions.size * (1 + is_stochastic), settings.normalization == "layer"
        dtype = acting_dtype(task.acting_precision, device)
        self._tower = frozen_tower(task.inputs, outputs, task.network, layer_norm, dtype).to(device)
        self._sigma, self._warming_up = torch.zeros((), device=device), torch.zeros((), device=device)

    def load(self, weights: Tensors) -> None:
        copy_weights(self._tower, "policy", weights)
        self._sigma.copy_(weights["noise_scale"] * self._sigma_factor)
        self._warming_up.copy_(weights["warming_up"])

    def explore(self, inputs: Tensors) -> dict[str, Tensor]:
        (output, chosen), settings = self._tower.step_with_memory(inputs), self._noise
        normal = torch.randn_like(output.chunk(1 + self._is_stochastic, 1)[0])
        if self._is_stochastic:
            action = squashed_sample(output, inputs.get(correlated.NOISE, normal))[0]
        elif settings.kind == "ou":
            expected, std = ornstein_uhlenbeck_moments(
                inputs[OU_NOISE] + settings.initial_value, settings, 1.0
            )
            noise = expected + self._sigma * std * normal
            action, chosen["noise"] = output.tanh() + noise, noise - settings.initial_value
        else:
            action = output.tanh() + settings.mean + self._sigma * normal
        action = torch.where(self._warming_up > 0, 2 * torch.rand_like(action) - 1, action)
        return chosen | {"action": action.clamp(-1, 1)}


class ExportedDDPG(nn.Module):
    """The noise-free action, from the weights in the plain form that actors get."""

    def __init__(self, settings: DDPGSettings, task: Task, is_stochastic: bool, weights: Arrays) -> None:
        super().__init__()
        self._size = task.actions.size
        outputs, layer_norm = self._size * (1 + is_stochastic), settings.normalization == "layer"
        self.policy = loaded_policy(weights, task.inputs, outputs, task.network, layer_norm)

    def forward(self, inputs: Tensors) -> Tensors:
        output, chosen = self.policy.step_with_memory(inputs)
        return chosen | {"action": output[:, : self._size].tanh()}


class Temperature(nn.Module):
    def __init__(self, value: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor([value]).log())


class KnownModel:
    """Computes an action's value from the environment's exact model and critics that see only states.

    The model is `Class(**env_args)`. It maps an observation and an action to the expected reward [batch], the
    probability of each outcome [batch, outcome], and the next observations [batch, outcome, observation].
    """

    def __init__(self, name: str, task: Task, device: torch.device) -> None:
        kind = import_class(name, "model", nn.Module, "torch.nn.Module")
        require_matching_arguments(kind, task.env_args, f"env_args do not fit the model '{name}'")
        low, high = (torch.tensor(bound, device=device) for bound in (task.actions.low, task.actions.high))
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self._gamma = task.signals["env"].gamma or 0.0
        self.unit = torch.ones((), device=device)  # of the critics' outputs
        size = task.inputs.training["obs"].size
        with blame("model", name):
            self._module = kind(**copy.deepcopy(task.env_args)).to(device).requires_grad_(False)
            trial = torch.zeros(_TRIAL_ROWS, size, device=device), self._centre.expand(_TRIAL_ROWS, -1)
            shapes = [list(tensor.shape) for tensor in self._module(*trial)]
        outcomes = shapes[1][-1] if len(shapes) == 3 and shapes[1] else 0
        if shapes != [[_TRIAL_ROWS], [_TRIAL_ROWS, outcomes], [_TRIAL_ROWS, outcomes, size]]:
            raise InputError(
                f"The model '{name}' should return tensors [batch], [batch, outcome] and [batch, outcome, "
                f"{size}], but for a batch of {_TRIAL_ROWS} returned {shapes}."
            )

    def __call__(self, obs: Tensor, action: Tensor, values: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        """r + gamma E[V(next)] as [batch, 1], for each of the critics that `values` runs."""
        reward, probability, following = self._module(obs, self._centre + self._radius * action)
        return [
            (reward / self.unit + self._gamma * (probability * value.view_as(probability)).sum(1))[:, None]
            for value in values(following.flatten(0, 1))
        ]
