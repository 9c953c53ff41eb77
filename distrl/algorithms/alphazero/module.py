"""A trained AlphaZero network, as `policy.module`."""

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.alphazero.acting import SO_FAR_CLIP, is_bounded
from distrl.algorithms.alphazero.network import PolicyValue
from distrl.algorithms.alphazero.planner import SO_FAR
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.interfaces import Task
from distrl.core.search import JointActions
from distrl.core.specs import CRITIC, MASK, Arrays
from distrl.networks.encoders import Tensors
from distrl.networks.policy_module import PolicyModule
from distrl.networks.shapes import critic_size
from distrl.networks.tower import load_tower


class AlphaZeroModule(PolicyModule):
    has_critic = True  # the actors need it, so it is among the published weights
    value_moments: Tensor  # the mean and the standard deviation
    so_far_scaling: Tensor  # [2, 2] the means, then the factors

    def __init__(self, settings: AlphaZeroSettings, task: Task, weights: Arrays) -> None:
        super().__init__()
        joint, branches = JointActions(task.actions), task.actions.branches
        self._is_bounded = is_bounded(settings, task)
        trained = PolicyValue(task, joint.count, self._is_bounded, torch.float32)
        self.policy, self.critic = trained.policy, trained.critic
        load_tower(self.policy, weights, "policy")
        if self.critic:
            load_tower(self.critic, weights, "critic")
            self.critic_inputs = [CRITIC] * bool(critic_size(task.inputs)) + [SO_FAR] * (not task.is_game)
        for name in ("value_moments", "so_far_scaling"):
            self.register_buffer(name, torch.tensor(weights[name]))
        choices = joint.split(np.arange(joint.count)).reshape(joint.count, -1)
        self._in_mask = torch.tensor(choices + np.cumsum(branches) - branches).long()  # [action, branch]

    def forward(self, inputs: Tensors) -> Tensors:
        output = self.policy.step(inputs)[0]
        logits = output[:, : len(self._in_mask)]
        if MASK in inputs:
            logits = logits.masked_fill(~inputs[MASK][:, self._in_mask].all(2), -torch.inf)
        if not self.gives_values(inputs):
            return {"logits": logits}
        if SO_FAR in self.critic_inputs:
            mean, scale = self.so_far_scaling
            inputs = {**inputs, SO_FAR: ((inputs[SO_FAR] - mean) * scale).clamp(-SO_FAR_CLIP, SO_FAR_CLIP)}
        value = (self.critic.step(inputs)[0] if self.critic else output)[:, -1:]
        mean, std = self.value_moments
        return {"logits": logits, "value": value.tanh() if self._is_bounded else value * std + mean}
