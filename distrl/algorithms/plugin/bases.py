"""The classes that a user's algorithm is built from: three base classes and a network."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from distrl.algorithms.plugin.state import Part, load_module, load_part, module_tensors, part_state, parts_in
from distrl.compute.flat import DownloadedWeights
from distrl.compute.transfer import as_tensor
from distrl.core.errors import InputError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import CompileMode, Demand, Hardware, Retraced, Task
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.parameters import Weights, prefixed, section
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout, Spaces
from distrl.core.specs import Array, Arrays, Columns
from distrl.networks.settings import NetworkSettings
from distrl.networks.torch_acting import DeviceTowers
from distrl.networks.tower import Tower

_DEFAULT_ENVS = 16


class Acting(ABC):
    """The half of an algorithm that chooses actions. It runs on each actor and in a loaded policy.

    Its inputs are NumPy arrays `[env, ...]` by name, after the connectors. Gradients are off.

    Attributes:
        policy: A torch module built like the learning half's `policy`, whose weights it receives.
    """

    policy: nn.Module

    @abstractmethod
    def explore(self, inputs: Arrays) -> Arrays:
        """Chooses the actions to learn from.

        Returns:
            An array `[env, ...]` for `action` and for each other name in `Algorithm.columns`.
        """

    @abstractmethod
    def exploit(self, inputs: Arrays) -> Arrays:
        """Chooses actions without noise, for evaluation. Returns the same columns as `explore`."""

    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        """Gives the distribution that `explore` samples from.

        Only recording episodes and estimating a policy's value from logs need it.

        Args:
            inputs: The same inputs that `explore` takes.
            action: `[env, value]`, the action that was taken.

        Returns:
            `Retraced(distribution, {})`, with a distribution such as `Choices`.

        Raises:
            InputError: Unless a subclass overrides this method.
        """
        raise InputError(
            f"{type(self).__name__} has no retrace(inputs, action), so the probabilities of its actions are "
            "unknown. Add that method to record its episodes or to estimate its value from logs."
        )

    def value(self, inputs: Arrays, action: Array | None) -> Array:
        """Answers a loaded policy's `value`. A critic that it uses must be a part of `policy`.

        Args:
            inputs: The same inputs that `explore` takes, and those of the `critic_keys`.
            action: An action for each row, as `explore` returns it, or None for the observations' values.

        Returns:
            Values in the units of the return: `[env]`, or `[env, signal]` with several reward signals.

        Raises:
            InputError: Unless a subclass overrides this method.
        """
        raise InputError(
            f"{type(self).__name__} has no value(inputs, action), so the policy gives no values. Add that "
            "method, and make the critic a part of `policy` in both halves."
        )

    def load(self, weights: Arrays) -> None:
        """Copies the newest `weights`, which are arrays by name, into `policy` in evaluation mode."""
        load_module(self.policy.eval(), section("policy", weights))


class Learning(ABC):
    """The half of an algorithm that trains. It runs on the learner.

    A checkpoint holds each attribute that is a module, a tensor, an optimiser, a scheduler or a random
    generator, also inside lists, tuples and dicts. Create them in the constructor, so that they can be
    filled when a run resumes.

    Attributes:
        policy: The torch module whose parameters and buffers go to the actors after each update.
    """

    policy: nn.Module

    @abstractmethod
    def update(self, batch: Fragment, progress: float) -> Mapping[str, Any]:
        """Learns from one batch.

        Args:
            batch: `batch[name]` is `[time, env, ...]` for `reward`, `terminated`, `truncated`, `valid` and
                the algorithm's own columns. Leave out the steps where `valid` is false.
            progress: The fraction of the run that is done, from 0 to 1.

        Returns:
            Numbers by the names in `Algorithm.metrics`. The extra name `updates` says how many updates the
            batch counts as, if that is not 1.
        """

    def weights(self) -> Weights:
        """Returns a copy of the weights of `policy`, which `Acting.load` receives as arrays."""
        return DownloadedWeights({f"policy/{name}": one for name, one in module_tensors(self.policy).items()})

    def state(self) -> Arrays:
        """Returns what a checkpoint stores, as finite NumPy arrays by name.

        Extend this method and `load` to save anything else, such as a counter or a replay buffer.
        """
        state: Arrays = {}
        for name, part in parts_in(vars(self)):
            state |= prefixed(name, part_state(part))
        return state

    def load(self, state: Arrays) -> None:
        """Restores the arrays that `state` returned, when a run resumes."""
        for part, arrays in self._stored_parts(state):
            load_part(part, arrays)

    def inherit(self, state: Arrays) -> None:
        """Loads only the modules from another run's `state`, for `init_from`."""
        for part, arrays in self._stored_parts(state):
            if isinstance(part, nn.Module):
                load_module(part, arrays)

    def close(self) -> None:  # noqa: B027 (most have nothing to release)
        """Releases resources. It is called once, when the learner ends."""

    def _stored_parts(self, state: Arrays) -> Iterator[tuple[Part, Arrays]]:
        """An older checkpoint may lack any part except a module that is a direct attribute."""
        for name, part in parts_in(vars(self)):
            if (arrays := section(name, state)) or isinstance(vars(self).get(name), nn.Module):
                yield part, arrays


class Algorithm(ABC):
    """The class that `algorithm=module:Class` names. It builds the acting and the learning half.

    Every process builds its own instance, so it holds nothing that is learned. Override the constructor to
    raise `InputError` for a task that the algorithm cannot learn.

    Args:
        settings: The algorithm's section of the config. It is kept as `self.settings`.
        task: The inputs, actions, reward signals and network settings. It is kept as `self.task`.

    Attributes:
        section: The name of the algorithm's section in a config.
        settings_type: A subclass of `Settings` in which every field has a default.
        metrics: The meaning of each name that `Learning.update` returns. Declare `name/label` to return
            `name/a` and `name/b`.
        is_learner_bound: True if the actors mostly wait, so that the learner may use their cores.
    """

    section: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    metrics: ClassVar[Mapping[str, str]] = {}
    is_learner_bound: ClassVar[bool] = False

    def __init__(self, settings: Any, task: Task) -> None:
        self.settings, self.task = settings, task

    @abstractmethod
    def demand(self) -> Demand:
        """Says how many fragments of what length make one batch, and how old they may be."""

    @abstractmethod
    def acting(self, rng: np.random.Generator, place: float) -> Acting:
        """Builds the acting half.

        Args:
            rng: The generator to explore with.
            place: The actor's position, from 0 for the first actor to 1 for the last.
        """

    @abstractmethod
    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> Learning:
        """Builds the learning half.

        Args:
            seed: The run's seed. torch is seeded with it during this call.
            sight: Turns a batch into network inputs, as in `steps, bootstraps = sight(batch)`.
            hardware: Its `device` is the one to train on.
        """

    @staticmethod
    def defaults(spaces: Spaces, has_images: bool) -> dict[str, Any]:
        """Returns config values that suit the environment, for the keys that the user leaves out."""
        return {}

    @staticmethod
    def columns(settings: Any, actions: ActionLayout, network: NetworkSettings) -> Columns:
        """Declares what the acting half returns for one environment, as a `Column` by name.

        It must include `{"action": actions.column}`. Each further column appears in the batch.
        """
        return {"action": actions.column}

    @staticmethod
    def total_envs(settings: Any) -> int:
        """Returns how many environments to spread over the actors if `envs_per_actor` is left out."""
        return _DEFAULT_ENVS


class Network(nn.Module):
    """The encoder and dense layers that the config's `network` section describes.

    In an acting half it computes on `actor_device` without gradients, and returns a tensor on the CPU.

    Args:
        task: The task that the algorithm was built with.
        outputs: The number of outputs for each row.
        output_gain: Scales the initial weights of the last layer.
        is_critic: If true, it has the widths `network.critic_hidden`, and also sees the `critic_keys`.

    Raises:
        InputError: If the config sets `network.memory`.
    """

    def __init__(self, task: Task, outputs: int, output_gain: float = 1.0, is_critic: bool = False) -> None:
        super().__init__()
        if task.network.memory:
            raise InputError("This algorithm's network has no memory. Remove network.memory, and use views.")
        # This attribute's name is part of every checkpoint key.
        self.stream = Tower(task.inputs, outputs, task.network, output_gain, is_critic=is_critic)
        self._on_device: DeviceTowers | None = None

    def act_on(self, device: torch.device, mode: CompileMode) -> None:
        """Moves the network to an actor's device. distrl calls this, so an algorithm need not."""
        self._on_device = DeviceTowers([self.stream], device, mode)

    def forward(self, inputs: Mapping[str, Array | Tensor]) -> Tensor:
        """Maps inputs `[row, ...]` by name, as arrays or as tensors on any device, to `[row, outputs]`."""
        if self._on_device:
            arrays = {
                name: one.numpy(force=True) if isinstance(one, Tensor) else one
                for name, one in inputs.items()
            }
            return torch.from_numpy(self._on_device(arrays, None)[0])
        device = next(self.parameters()).device
        tensors = {
            name: (one if isinstance(one, Tensor) else as_tensor(one)).to(device)
            for name, one in inputs.items()
        }
        output: Tensor = self.stream(self.stream.features(tensors))
        return output
