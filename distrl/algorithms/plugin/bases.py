"""The interfaces of `core/interfaces.py` as base classes, with a default wherever one makes sense."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import nn

from distrl.algorithms.plugin.state import load_module, load_part, module_tensors, part_state, parts_in
from distrl.compute.flat import DownloadedWeights
from distrl.core.errors import InputError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Demand, Hardware, InputBuilderProtocol, Retraced, Task
from distrl.core.parameters import Weights, prefixed, section
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout, Spaces
from distrl.core.specs import Array, Arrays, Columns
from distrl.networks.settings import NetworkSettings

_DEFAULT_ENVS = 16


class Acting(ABC):
    """Runs on each actor and in a loaded policy, without gradients. Inputs are [env, ...] by name."""

    policy: nn.Module  # gets the weights of the learning half's `policy`

    @abstractmethod
    def explore(self, inputs: Arrays) -> Arrays:
        """An `action` to learn from, and the algorithm's other columns, each [env, ...]."""

    @abstractmethod
    def exploit(self, inputs: Arrays) -> Arrays:
        """The same, with the noise-free action."""

    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        """What `explore` draws from. Only recording and judging from logs need it."""
        raise InputError(
            f"{type(self).__name__} has no retrace(inputs, action), so the probabilities of its actions are "
            "unknown. Add that method to record its episodes or to judge it from logs."
        )

    def load(self, weights: Arrays) -> None:
        load_module(self.policy.eval(), section("policy", weights))


class Learning(ABC):
    """Runs on the learner. Each attribute that is a `Part` is saved, as are those in lists and dicts."""

    policy: nn.Module  # goes to the actors after each update

    @abstractmethod
    def update(self, batch: Fragment, progress: float) -> Mapping[str, Any]:
        """Learn from a batch when the share `progress` of the run is done, and return metrics."""

    def weights(self) -> Weights:
        return DownloadedWeights({f"policy/{name}": one for name, one in module_tensors(self.policy).items()})

    def state(self) -> Arrays:
        state: Arrays = {}
        for name, part in parts_in(vars(self)):
            state |= prefixed(name, part_state(part))
        return state

    def load(self, state: Arrays) -> None:
        for name, part in parts_in(vars(self)):
            if (arrays := section(name, state)) or self._is_own_module(name):
                load_part(part, arrays)

    def inherit(self, state: Arrays) -> None:
        """For `init_from`: takes the modules of another run's state, and nothing else."""
        for name, part in parts_in(vars(self)):
            if isinstance(part, nn.Module) and (
                (arrays := section(name, state)) or self._is_own_module(name)
            ):
                load_module(part, arrays)

    def close(self) -> None:  # noqa: B027 (most have nothing to release)
        """Called once, when the learner ends."""

    def _is_own_module(self, name: str) -> bool:
        """Every checkpoint has those. An older one lacks tensors, and all that is in a list or dict."""
        return isinstance(vars(self).get(name), nn.Module)


class Algorithm(ABC):
    """Built on the learner, on each actor and for a loaded policy, so it holds nothing that is learned."""

    section: ClassVar[str]  # of a config
    settings_type: ClassVar[type[Settings]] = Settings
    metrics: ClassVar[Mapping[str, str]] = {}  # `name`, or `name/label` for one with a label: meaning
    is_learner_bound: ClassVar[bool] = False  # actors mostly wait, so the learner may use their cores

    def __init__(self, settings: Any, task: Task) -> None:
        self.settings, self.task = settings, task

    @abstractmethod
    def demand(self) -> Demand: ...

    @abstractmethod
    def acting(self, rng: np.random.Generator, place: float) -> Acting:
        """`place` runs from 0 for the first actor to 1 for the last."""

    @abstractmethod
    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> Learning:
        """While it is built, torch draws from `seed`."""

    @staticmethod
    def defaults(spaces: Spaces, has_images: bool) -> dict[str, Any]:
        """Config values that suit the environment, for the keys that the user leaves out."""
        return {}

    @staticmethod
    def columns(settings: Any, actions: ActionLayout, network: NetworkSettings) -> Columns:
        """What the acting half returns for one environment."""
        return {"action": actions.column}

    @staticmethod
    def total_envs(settings: Any) -> int:
        """How many environments to spread over the actors when `envs_per_actor` is left out."""
        return _DEFAULT_ENVS
