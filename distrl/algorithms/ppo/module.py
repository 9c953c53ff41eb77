"""A trained PPO policy and its critic, as `policy.module`."""

import torch
from torch import Tensor

from distrl.algorithms.ppo.acting import recurrent_towers
from distrl.algorithms.ppo.network import ActorCritic
from distrl.compute.moments import DeviceMoments
from distrl.core.interfaces import Task
from distrl.core.parameters import section, with_shape
from distrl.core.specs import CRITIC, MASK, Arrays
from distrl.networks.encoders import Tensors
from distrl.networks.policy_module import PolicyModule, load_networks
from distrl.networks.shapes import MEMORY, critic_size
from distrl.networks.tower import Tower, load_tower, with_critic_input


class PPOModule(PolicyModule):
    value_mean: Tensor  # [signal]
    value_std: Tensor  # [signal]

    def __init__(self, task: Task, weights: Arrays, critic: Arrays) -> None:
        super().__init__()
        trained, continuous = ActorCritic(task, 1.0, torch.float32), task.actions.continuous
        self.policy, self.distribution = trained.policy, trained.distribution.requires_grad_(False)
        self._choices, self._towers = sum(task.actions.branches), recurrent_towers(task.network)
        self.has_critic, self.critic_inputs = bool(critic), [CRITIC] * bool(critic_size(task.inputs))
        load_tower(self.policy, weights, "policy")
        if continuous:
            log_std = with_shape(weights, "distribution.log_std", [continuous])
            self.distribution.log_std.copy_(torch.tensor(log_std))
        if critic:
            self.critic = trained.critic
            load_networks(self.critic, "critic", critic)
            returns = DeviceMoments(len(task.signals), torch.device("cpu"))
            returns.load(section("returns", critic))
            self.register_buffer("value_mean", returns.mean[:, 0].float())
            self.register_buffer("value_std", returns.std[:, 0].float())

    def forward(self, inputs: Tensors) -> Tensors:
        """Without a `value`, the critic's part of the memory is passed on as it is."""
        states: list[Tensor | None] = [*inputs[MEMORY].chunk(self._towers, 1)] if self._towers else [None]
        features, states[0] = self.policy.add_memory(self.policy.features(inputs), inputs, states[0])
        hidden = self.policy.hidden(features)
        logits, mean = self.policy.output(hidden).tensor_split([self._choices], 1)
        outputs = {}
        if self._choices:
            outputs["logits"] = logits.masked_fill(~inputs[MASK], -torch.inf) if MASK in inputs else logits
        if mean.shape[1]:
            outputs |= {"mean": mean, "std": self.distribution.log_std.exp().expand_as(mean)}
        if self.gives_values(inputs):
            if isinstance(self.critic, Tower):
                value, states[-1] = self.critic.step(inputs, states[-1])
            else:
                value = self.critic(with_critic_input(hidden, inputs))
            outputs["value"] = value * self.value_std + self.value_mean
        memory = [state for state in states if state is not None]
        return outputs | ({"memory": torch.cat(memory, 1)} if memory else {})
