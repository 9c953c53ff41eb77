"""An action's value from the environment's exact model, and a critic that only knows states."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from distrl.core.errors import InputError, blame
from distrl.core.imports import import_class, require_fitting_arguments
from distrl.core.interfaces import Task

_TRIAL_ROWS = 3


class KnownModel:
    """Around `Class(**env_args)`, which maps an observation and an action of the environment to the
    expected reward [batch], the probability of each outcome [batch, outcome], and the observation
    that each leads to [batch, outcome, observation].
    """

    def __init__(self, name: str, task: Task, device: torch.device) -> None:
        kind = import_class(name, "model", nn.Module, "torch.nn.Module")
        require_fitting_arguments(kind, task.env_args, f"env_args do not fit the model '{name}'")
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
