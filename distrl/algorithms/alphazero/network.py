"""AlphaZero's policy and value network, for training and for export."""

import numpy as np
import torch
from torch import Tensor, nn

from distrl.algorithms.alphazero.acting import critic_inputs
from distrl.core.interfaces import Task
from distrl.core.search import JointActions
from distrl.core.specs import MASK, Arrays
from distrl.networks.encoders import Tensors, auxiliary_loss
from distrl.networks.tower import Tower, loaded_policy

_OUTPUT_GAIN = 0.01  # the first searches then follow the rewards, and not the first weights


class PolicyValue(nn.Module):
    """With `network.shared`, the value is the policy's last output."""

    def __init__(self, task: Task, actions: int, is_bounded: bool, dtype: torch.dtype) -> None:
        super().__init__()
        settings, self._actions, self._is_bounded = task.network, actions, is_bounded
        self.policy = Tower(task.inputs, actions + settings.shared, settings, _OUTPUT_GAIN, dtype)
        self.critic = (
            None
            if settings.shared
            else Tower(critic_inputs(task), 1, settings, _OUTPUT_GAIN, dtype, is_critic=True)
        )

    def forward(self, inputs: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
        """Logits [row, action], values [row], and the loss [row] that the user's encoder adds."""
        features = self.policy.encoder(inputs)
        output = self.policy(features)
        value = (self.critic(self.critic.features(inputs)) if self.critic else output)[:, -1]
        auxiliary = auxiliary_loss(self.policy.encoder, features, inputs)
        return output[:, : self._actions], value.tanh() if self._is_bounded else value, auxiliary


class ExportedAlphaZero(nn.Module):
    """Takes the legal action with the highest logit, without search."""

    def __init__(self, task: Task, weights: Arrays) -> None:
        super().__init__()
        joint, branches = JointActions(task.actions), task.actions.branches
        self.policy = loaded_policy(weights, task.inputs, joint.count + task.network.shared, task.network)
        actions = joint.split(np.arange(joint.count))
        in_mask = actions.reshape(joint.count, -1) + np.cumsum(branches) - branches  # [joint action, branch]
        self._actions, self._in_mask = torch.tensor(actions), torch.tensor(in_mask).long()

    def forward(self, inputs: Tensors) -> Tensors:
        logits = self.policy.step(inputs)[0][:, : len(self._actions)]
        if MASK in inputs:
            logits = logits.masked_fill(~inputs[MASK][:, self._in_mask].all(2), -torch.inf)
        return {"action": self._actions[logits.argmax(1)]}
