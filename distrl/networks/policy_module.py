"""The base of `policy.module`: a trained policy and its critic as one torch module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distrl.core.errors import InputError
from distrl.core.parameters import section, with_shape
from distrl.core.specs import Arrays


class PolicyModule(nn.Module):
    """Maps the networks' inputs [row, ...] to the outputs that docs/how-to/policies.md lists.

    Its parameters and buffers have the names that a checkpoint gives the policy's weights.
    """

    has_critic = False  # a checkpoint may lack it
    rates_actions = False  # `forward` also takes an action [row, value], and its `value` is Q
    critic_inputs: Sequence[str] = ()  # what only the critic reads; without them there is no `value`

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(inputs, Mapping) and all(isinstance(one, Tensor) for one in inputs.values())):
            raise InputError(
                "The module takes a dict of tensors. Call policy.module(policy.inputs(observation))."
            )
        return super().__call__(inputs, *args, **kwargs)

    def gives_values(self, inputs: Mapping[str, Tensor]) -> bool:
        return self.has_critic and all(name in inputs for name in self.critic_inputs)


@torch.no_grad()
def load_networks(module: nn.Module, name: str, state: Arrays) -> None:
    """Fills the module that an optimiser's `state` calls `name`. A mask with an infinity is not stored."""
    stored = section("weights", state) | section("constants", state)
    for key, tensor in (*module.named_parameters(name), *module.named_buffers(name)):
        if tensor.isfinite().all():
            tensor.copy_(torch.tensor(with_shape(stored, key, tensor.shape)))
