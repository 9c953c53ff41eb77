"""A rollout on a simulator of tensors, whose data stays on the learner's device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distrl.actor.rollout import LockstepRollout
from distrl.actor.tensor_buffer import TensorBuffer
from distrl.agent.spec import AgentSpec
from distrl.compute.flat import DownloadedWeights
from distrl.compute.step import RepeatedStep
from distrl.compute.transfer import Uploader
from distrl.config.schema import Config
from distrl.connectors.critic import PipelineWithCritic
from distrl.connectors.normalize import Normalize
from distrl.connectors.pipeline import Pipeline
from distrl.connectors.tensor_stages import Method, TensorStages, lacking_tensor_form
from distrl.connectors.tensor_state import STARTED, EpisodeState, ViewHistory, reward_scalings, scaling
from distrl.core.errors import blame_environment
from distrl.core.interfaces import ActsOnTensors, CompileMode, Tensors
from distrl.core.parameters import Parameters
from distrl.core.spaces import Spaces, action_leaves
from distrl.core.specs import CRITIC, Array, Arrays
from distrl.envs.batched import BatchedSimulator
from distrl.envs.calls import EnvCall
from distrl.envs.nested import leaves, map_leaves
from distrl.envs.tensor_batch import TensorBatch
from distrl.exploration.correlated import CorrelatesNoise
from distrl.exploration.correlated_tensors import CorrelatedTensorNoise
from distrl.telemetry.stopwatch import Stopwatch

# These steps make the tensors that graphs will hold, and compare a user's connector with its NumPy form.
_EAGER_STEPS = 3


def reason_for_arrays(config: Config, agent: AgentSpec) -> str | None:
    """Says why this run's steps must pass through the host as arrays, if they must."""
    if not isinstance(agent.algorithm, ActsOnTensors):
        return f"the algorithm {config.algorithm} takes arrays"
    if config.record:
        return "they are recorded"
    if len({one.column for one in _normalizers(agent)}) < len(_normalizers(agent)):
        return "a column is normalised twice"
    pipelines: dict[Method, Pipeline] = {"observation": agent.connectors, "action": agent.action_connectors}
    for method, pipeline in pipelines.items():
        for index, stage in enumerate(pipeline.stages):
            is_late = index >= len(pipeline.recording_stages) and stage.does("observation")
            if type(stage.connector) is not Normalize and (is_late or stage.needs_arrays):
                return f"the connector {stage.name} takes arrays"
        for name in lacking_tensor_form(pipeline.stages, method):
            return f"the connector {name} has no method export_{method}"
    return None


class TensorRollout(LockstepRollout[TensorBatch]):
    """A step is three functions on tensors that stay in place: `_choose`, the simulator's, and `_store`.

    None of them reads anything back, so each can be a graph.
    """

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        first_seed: int,
        stopwatch: Stopwatch,
        position: float,
        simulator: BatchedSimulator,
        device: torch.device,
        mode: CompileMode,
    ) -> None:
        super().__init__(config.env, stopwatch)
        self._agent = agent = AgentSpec(config, spaces, acting_device=str(device))
        assert isinstance(agent.algorithm, ActsOnTensors)
        agent.reader.refuses_late_mask = config.refuse_late_mask
        self._acting = agent.algorithm.tensor_acting(device, position)
        self._noise: CorrelatedTensorNoise | None = None
        if isinstance(agent.algorithm, CorrelatesNoise) and agent.algorithm.noise_correlation(0):
            self._noise = CorrelatedTensorNoise(
                agent.algorithm, agent.slots, spaces.layout.continuous, device
            )
        self._connectors = TensorStages(agent.connectors.recording_stages, "observation")
        self._action_connectors = TensorStages(agent.action_connectors.stages, "action")
        self._buffer = TensorBuffer(agent.fragment_spec, device, agent.reader.masks)
        self._envs = TensorBatch(simulator, spaces, agent.reader, device, mode, config.spread_episodes)
        self._groups, self._device, self._mode, self._upload = [self._envs], device, mode, Uploader(device)
        self._scalings: Tensors = {}  # of the normalisers, and of the rewards that are viewed
        self._state = {STARTED: torch.zeros(agent.slots, device=device)}  # of views and connectors
        self._obs: Tensors = {}  # as a fragment stores it
        self._actions: Any = None
        self._steps = 0
        self._choose_step: Callable[[], None] = self._choose
        self._store_step: Callable[[], None] = self._store
        self._first_seed = first_seed
        with blame_environment(self._name):
            self._reset()

    def load(self, parameters: Parameters) -> None:
        if parameters.version != self._version:
            assert isinstance(parameters.weights, DownloadedWeights)
            self._acting.load(parameters.weights.tensors())
            self._agent.load_statistics(parameters.statistics)
            if self._noise:
                self._noise.load(parameters.version)
            scalings = {one.column: scaling(*one.scaling[1:]) for one in _normalizers(self._agent)}
            _overwrite(self._scalings, self._upload.arrays(scalings | reward_scalings(self._agent.views)))
            self._version = parameters.version

    def _call(self, call: EnvCall) -> None:
        self._envs.call(call)

    @torch.no_grad()
    def _reset(self) -> None:
        self._envs.reset(self._first_seed)
        self._record_obs()

    def _begin(self, empty: Callable[..., Array]) -> range:
        return self._buffer.begin(self._obs)

    @torch.no_grad()
    def _act(self, group: TensorBatch, row: int) -> None:
        self._choose_step()
        self._stopwatch.lap("policy")
        group.send(self._actions)

    @torch.no_grad()
    def _observe(self, group: TensorBatch, row: int) -> None:
        group.receive()
        self._store_step()
        self._steps += 1
        if self._steps == _EAGER_STEPS:
            self._connectors.is_checking = self._action_connectors.is_checking = False
            self._choose_step = RepeatedStep(self._choose, self._device, self._mode)
            self._store_step = RepeatedStep(self._store, self._device, self._mode)
        self._stopwatch.lap("env")

    def _cut(self, row: int) -> Arrays:
        self._buffer.write(self._obs)
        arrays = self._buffer.cut()
        self._envs.drain_info(self.info, self.final_info)
        self._stopwatch.lap("env")
        return arrays

    def _choose(self) -> None:
        envs, state = self._envs, self._episode_state()
        rewards = {name: one for name, one in envs.outcome.items() if name.startswith("reward")}
        history = ViewHistory(self._agent.views, state, self._scalings)
        noise = self._noise.step(self._state[STARTED]) if self._noise else {}
        chosen = self._acting.explore(history.inputs(self._obs, rewards) | envs.mask | noise)
        history.record(chosen | envs.mask | {"valid": torch.ones_like(envs.outcome["reward"])})
        self._buffer.write(self._obs | envs.mask | chosen)
        actions = self._action_connectors(chosen["action"], state)
        self._keep(state)
        if self._actions is None:
            dtypes = (getattr(one, "dtype", "int64") for one in action_leaves(self._agent.spaces.action))
            self._actions = map_leaves(lambda one: one.to(getattr(torch, next(dtypes)), copy=True), actions)
        for target, values in zip(leaves(self._actions), leaves(actions), strict=True):
            target.copy_(values)

    def _store(self) -> None:
        outcome, started = self._envs.outcome, self._state[STARTED]
        started.fill_(1)
        final_obs = self._recorded(self._envs.final_obs, self._episode_state())  # its state ends with it
        self._buffer.end_step(outcome, final_obs, self._envs.success, self._envs.is_partial)
        started.copy_(outcome["valid"] & ~(outcome["terminated"] | outcome["truncated"]))
        self._record_obs()

    def _record_obs(self) -> None:
        _overwrite(self._obs, self._recorded(self._envs.obs, state := self._episode_state()))
        self._keep(state)

    def _recorded(self, raw: Tensors, state: EpisodeState) -> Tensors:
        """What `Pipeline.record` gives."""
        pipeline, critic = self._agent.connectors, {}
        if isinstance(pipeline, PipelineWithCritic):
            critic = {CRITIC: pipeline.join.export_observation(raw, {})["obs"]}
            raw = {name: one for name, one in raw.items() if name not in pipeline.critic_names}
        recorded: Tensors = self._connectors(raw, state)
        return recorded | critic

    def _episode_state(self) -> EpisodeState:
        return EpisodeState(self._state, self._agent.slots)

    def _keep(self, state: EpisodeState) -> None:
        _overwrite(self._state, {name: one for name, one in state.stored.items() if name != STARTED})


def _normalizers(agent: AgentSpec) -> list[Normalize]:
    return [one for one in agent.connectors.replayed if isinstance(one, Normalize)]


def _overwrite(targets: dict[str, Tensor], values: Tensors) -> None:
    """In place, once a name has its tensor."""
    for name, one in values.items():
        if name in targets:
            targets[name].copy_(one)
        else:
            targets[name] = one.clone(memory_format=torch.contiguous_format)
