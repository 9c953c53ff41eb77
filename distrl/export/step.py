"""What an exported file computes: one step of each of a batch of episodes, as `Policy.act` takes it."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.connectors.tensor_stages import TensorStages
from distrl.connectors.tensor_state import EpisodeState, ViewHistory, reward_scalings
from distrl.core.errors import InputError, RunError, blame
from distrl.core.interfaces import Exportable, Tensors
from distrl.core.specs import MASK, Column, is_observation
from distrl.export.interface import (
    Interface,
    Port,
    action_ports,
    leaf_at,
    observed_ports,
    rescaled,
    sample_inputs,
)

_TRIAL_ROWS, _TRIAL_STEPS = 16, 3
_SCALES = (0.0, 1e-9, 1e-6, 1e-3, 1.0, 10.0, 1e3, 1e6, 1e9)


class ExportedStep(nn.Module):
    """From the interface's inputs to its outputs, both in order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = checkpoint.config
        parts = AgentSpec(config, checkpoint.spaces, 1, with_critic=False)
        parts.load_statistics(checkpoint.statistics)
        if not isinstance(parts.algorithm, Exportable):
            raise InputError(
                f"The algorithm '{config.algorithm}' does not offer export. Give its class the method "
                "exported(weights), which returns a torch module that does what its acting half's exploit "
                "does; or act with distrl.load_policy."
            )
        self._connectors = TensorStages(parts.connectors.stages, "observation")
        self._action_connectors = TensorStages(parts.action_connectors.stages, "action")
        self._views, self._spaces = parts.views, parts.spaces
        self._scalings = {name: torch.tensor(one) for name, one in reward_scalings(parts.views).items()}
        self._algorithm_name = config.algorithm
        self.network = parts.algorithm.exported(checkpoint.policy).eval().requires_grad_(False)
        self.users_connectors = self._connectors.users + self._action_connectors.users
        self.interface = Interface(observed_ports(parts), action_ports(checkpoint.spaces.action))
        stored = self._run_trial(1.0, signed=False).stored.items()
        state = (Port("state", (name,), tuple(one.shape[1:]), one.numpy().dtype.name) for name, one in stored)
        self.interface = replace(self.interface, state=tuple(state))
        if self.users_connectors:  # a connector's two forms may differ only for values of some size or sign
            for scale, signed in itertools.product(_SCALES, (False, True)):
                with contextlib.suppress(RunError):  # it may refuse values that its environment never gives
                    self._run_trial(scale, signed)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        interface = self.interface
        count, names = len(interface.observed), [str(port.path[0]) for port in interface.state]
        state = EpisodeState(dict(zip(names, tensors[count:], strict=True)), tensors[0].shape[0])
        actions = self._act(dict(zip(interface.observed, tensors[:count], strict=True)), state)
        return *actions, *(state.stored[name] for name in names)

    def example(self, rows: int) -> list[Tensor]:
        """Inputs for the first step of some episodes."""
        drawn = sample_inputs(self.interface.observed, self._spaces, rows)
        state = [np.zeros((rows, *port.shape), port.dtype) for port in self.interface.state]
        return [torch.from_numpy(one) for one in (*drawn.values(), *state)]

    def _act(self, observed: Tensors, state: EpisodeState) -> list[Tensor]:
        obs = {name: one for name, one in observed.items() if is_observation(name)}
        mask = {MASK: observed[MASK]} if MASK in observed else {}
        rewards = {name: one for name, one in observed.items() if name not in obs | mask}
        history = ViewHistory(self._views, state, self._scalings)
        inputs = history.inputs(self._connectors(obs, state), rewards) | mask
        with blame("algorithm", self._algorithm_name):
            chosen = self.network(inputs)
            action = _checked_action(chosen, self._spaces.layout.column)
        history.record(chosen | mask | {"valid": torch.ones(state.rows)})
        ports = self.interface.actions.values()
        if any(port.dtype == "float64" for port in ports):  # float32 could not hold their bounds
            action = action.double()
        sent = self._action_connectors(action, state)
        return [leaf_at(sent, port.path).to(getattr(torch, port.dtype)) for port in ports]

    @torch.no_grad()
    def _run_trial(self, scale: float, signed: bool) -> EpisodeState:
        """A few steps, in which each of the user's connectors is checked."""
        state, ports = EpisodeState({}, _TRIAL_ROWS), self.interface.observed
        for seed in range(_TRIAL_STEPS):
            state = EpisodeState(state.stored, _TRIAL_ROWS)
            drawn = rescaled(sample_inputs(ports, self._spaces, _TRIAL_ROWS, seed, signed), ports, scale)
            with np.errstate(all="ignore"):
                self._act({name: torch.from_numpy(values) for name, values in drawn.items()}, state)
        return state


def _checked_action(chosen: object, column: Column) -> Tensor:
    action = chosen.get("action") if isinstance(chosen, Mapping) else None
    if not isinstance(action, Tensor) or action.shape[1:] != column.shape:
        raise ValueError(f"its exported module should return a dict whose 'action' has rows of {column}")
    return action.to(getattr(torch, column.dtype))
