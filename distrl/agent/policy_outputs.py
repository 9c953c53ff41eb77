"""What a loaded policy can tell besides its action: values, probabilities, and its torch module."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.agent.given_steps import flat_actions_of
from distrl.agent.spec import AgentSpec, critic_columns
from distrl.checkpoint.file import Checkpoint
from distrl.connectors.actions import Clip, Rebuild, Unsquash
from distrl.connectors.critic import PipelineWithCritic
from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError, suggest
from distrl.core.interfaces import ActingProtocol, ValuingProtocol
from distrl.core.specs import CENTRAL, CRITIC, Array, Arrays
from distrl.envs.observations import ObservationReader
from distrl.envs.results import StepError
from distrl.exploration.distributions import Choices

if TYPE_CHECKING:
    from torch import nn


class CriticInput:
    """Reads the `critic_keys` and a central critic's state, which a policy does not need in order to act."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        columns = critic_columns(config, checkpoint.spaces)
        named = checkpoint.spaces.named_parts(config.action_mask == "observation")
        self._reader = ObservationReader({name: named[name] for name in columns if name != CENTRAL})
        self._central = columns.get(CENTRAL)
        self._pipeline = None
        if columns:
            clip = config.observation_clip if config.normalize_observations else None
            self._pipeline = PipelineWithCritic([], {}, 1, config.seed, columns, clip)
            with checkpoint.as_file_error():
                self._pipeline.load(checkpoint.statistics)

    def read(self, observations: Sequence[Any], state: Any = None) -> Arrays:
        """Raises `StepError` if an observation lacks one of the keys, or the `state` is missing."""
        if self._pipeline is None:
            return {}
        columns = self._reader.listed(observations)
        if self._central:
            try:
                rows = np.asarray(state, np.float32).reshape(-1, self._central.size)
                columns[CENTRAL] = np.broadcast_to(rows, (len(observations), self._central.size))
            except (TypeError, ValueError):
                raise StepError(
                    f"its critic is central, and needs {self._central.size} more values. Pass "
                    "state=env.state()"
                ) from None
        return self._pipeline.observation(columns)


class PolicyOutputs:
    """Its methods take the networks' inputs [row, ...], and the environment's own action for each row."""

    def __init__(self, checkpoint: Checkpoint, parts: AgentSpec) -> None:
        self._checkpoint, self._parts, self._name = checkpoint, parts, checkpoint.config.algorithm

    def new_module(self) -> "nn.Module":
        import torch

        checkpoint = self._checkpoint
        with checkpoint.as_file_error(), torch.random.fork_rng(devices=[]):
            module = self._parts.algorithm.module(checkpoint.policy, checkpoint.critic)
        return module.eval().requires_grad_()

    @functools.cached_property
    def _module(self) -> Any:
        """Not the user's, who may change that or move it to another device."""
        return self.new_module().requires_grad_(False)

    def load_state_dict(self, state: Mapping[str, Any]) -> Arrays:
        """Values follow `state` from now on. Returns the weights for the acting half."""
        module = self.new_module().requires_grad_(False)
        try:
            module.load_state_dict(state)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"That is not a state_dict of this policy's module. {error}") from None
        if broken := [name for name, one in module.state_dict().items() if one.isnan().any()]:
            raise InputError(f"The state_dict's '{broken[0]}' holds NaN.")
        self._module, given = module, module.state_dict()
        # A user's algorithm has its weights under `policy/`.
        names = {name: name.removeprefix("policy/") for name in self._checkpoint.policy}
        changed = {name: given[key].float().numpy().copy() for name, key in names.items() if key in given}
        return self._checkpoint.policy | changed

    def copy_weights_to(self, module: "nn.Module") -> None:
        if "_module" in vars(self):
            module.load_state_dict(self._module.state_dict())

    def values(
        self, acting: ActingProtocol, inputs: Arrays, actions: Sequence[Any] | None, signal: str
    ) -> Array:
        signals = list(self._parts.signals)
        if signal not in signals:
            raise InputError(
                f"The policy has no reward signal {signal!r}.{suggest(str(signal), signals)} It has: "
                f"{', '.join(signals)}."
            )
        action = None
        if actions is not None:
            values, flat = self._action_values(actions, "the value of an action is unknown")
            column = self._checkpoint.spaces.layout.column
            action = values.to_policy(values.clipped(flat)).reshape(-1, *column.shape).astype(column.dtype)
        if isinstance(acting, ValuingProtocol):
            by_signal = acting.value(inputs, action)
        else:
            by_signal = self._critic_values(inputs, action)
        return by_signal[:, signals.index(signal)].astype(float)

    def probabilities(
        self, acting: ActingProtocol, inputs: Arrays, actions: Sequence[Any] | None
    ) -> Array | tuple[Array, ...]:
        layout, rows = self._checkpoint.spaces.layout, len(next(iter(inputs.values())))
        unknown = "the probabilities of its actions are unknown"
        if actions is not None:
            values, flat = self._action_values(actions, unknown)
            log_prob = values.log_prob(acting.retrace(inputs, values.to_policy(flat)).distribution, flat)
            if log_prob is None:
                raise InputError("The policy explores without noise, so its actions have no density.")
            return np.where(np.isclose(flat, values.clipped(flat)).all(1), np.exp(log_prob), 0)
        self._require_plain_actions(unknown)
        if layout.continuous:
            raise InputError(
                "The policy has continuous actions, which cannot be listed. For the density of one, call "
                "policy.probabilities(observation, action=action). policy.module gives the distribution."
            )
        distribution = acting.retrace(inputs, np.zeros((rows, len(layout.branches)))).distribution
        if layout.is_one_choice:
            return distribution.shares
        if not isinstance(distribution, Choices):
            raise InputError(
                f"{self._name} gives the probability of a whole action only. Pass action=action."
            )
        return distribution.marginals()

    def _critic_values(self, inputs: Arrays, action: Array | None) -> Array:
        import torch

        module = self._module
        if not module.has_critic:
            raise InputError(
                f"{self._checkpoint.path or 'The checkpoint'} holds no critic, as a frozen policy or a best "
                "checkpoint of the formats 4 to 6 does not. Load the latest checkpoint of the run that "
                "trained it."
            )
        if missing := [name for name in module.critic_inputs if name not in inputs and name != CRITIC]:
            raise InputError(
                "The critic also takes the episode's steps and return until now. Call "
                f"policy.value(observation, {missing[0]}=(steps, episode_return)); at the start it is (0, 0)."
            )
        tensors = {name: torch.tensor(one) for name, one in inputs.items()}
        with torch.no_grad():
            if action is None:
                return np.asarray(module(tensors)["value"])
            if not module.rates_actions:
                raise InputError(
                    f"The critic of {self._name} rates an observation, not an action. Leave out action."
                )
            return np.asarray(module(tensors, torch.tensor(action))["value"])

    def _action_values(self, actions: Sequence[Any], unknown: str) -> tuple[ActionValues, Array]:
        self._require_plain_actions(unknown)
        space = self._checkpoint.spaces.action
        rescales = any(type(one) is Unsquash for one in self._parts.action_connectors)
        values, flat = ActionValues(space, rescales), flat_actions_of(actions, space)
        is_outside = ((flat != values.clipped(flat)) | (flat != flat.round())) & values.is_choice
        if is_outside.any():
            raise StepError(f"the action holds {flat[is_outside][0]:g}, which is outside its space")
        return values, flat

    def _require_plain_actions(self, unknown: str) -> None:
        pipeline = self._parts.action_connectors
        for name, connector in zip(pipeline.names, pipeline, strict=True):
            if type(connector) not in (Clip, Rebuild, Unsquash):
                raise InputError(
                    f"The action connector '{name}' changes what the network chooses, so {unknown}. For the "
                    "network's own choices, remove it from policy.action_connectors, or use policy.module."
                )
