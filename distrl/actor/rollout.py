"""Steps environments with a policy, and collects the steps as fragments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from distrl.actor.batches import ONE_CORE, Host, open_batches
from distrl.actor.buffer import RolloutBuffer
from distrl.agent.recorder import EpisodeRecorder
from distrl.agent.search.lookahead import Lookahead, SelfPlay
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.errors import blame_environment
from distrl.core.fragment import Fragment
from distrl.core.interfaces import UNCLIPPED_ACTION, SearchingProtocol
from distrl.core.parameters import Parameters
from distrl.core.spaces import Spaces
from distrl.core.specs import ALL, MASK, Array, Arrays
from distrl.envs.batch import BatchStep, EnvBatch, LoopBatch
from distrl.envs.calls import EnvCall
from distrl.envs.info import InfoSums, Sums
from distrl.envs.source import EnvSource
from distrl.exploration.correlated import CorrelatedNoise, CorrelatesNoise
from distrl.mcts.restoring.snapshots import Snapshots
from distrl.networks.shapes import dense_weights
from distrl.telemetry.stopwatch import Stopwatch

# Above this many multiplications a step (weights times rows), a GPU is faster. A core needs 0.5 ms for them.
_MIN_GPU_PRODUCTS = 1 << 24

Group = TypeVar("Group")


@dataclass
class _EnvGroup:
    """Environments that step together, and their current observations."""

    envs: EnvBatch
    slots: slice
    first_seed: int
    raw_obs: Arrays
    obs: Arrays  # as a fragment stores it
    mask: Array | None


class BaseRollout(ABC):
    """An actor's environments and policy. Episodes continue from one fragment into the next.

    `stopwatch` gets the time of the phases `policy` and `env`.
    """

    def __init__(self, env_name: str, stopwatch: Stopwatch) -> None:
        self._name, self._stopwatch, self._version = env_name, stopwatch, -1
        self.info, self.final_info = InfoSums(), InfoSums()  # of every step, and of episodes' last steps
        self.recorder: EpisodeRecorder | None = None
        self._resources = ExitStack()
        self._has_stepped = self._must_reset = False

    def collect(self, empty: Callable[..., Array] = np.empty) -> Fragment:
        """Collects one fragment. Observations that are arrays come from `empty(shape, dtype)`.

        No step is under way before or after the call, so one policy version makes the whole fragment.
        """
        with blame_environment(self._name):
            if self._must_reset:
                self._reset()
            self._has_stepped, self._must_reset = True, False
            return self._collect(empty)

    def call(self, method: str, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> None:
        """Calls a public method of every environment, between two fragments. Episodes under way go on.

        After calls that come before the first fragment, the environments are reset again with their seeds.
        An actor that joins late then plays no episode that began without them.

        After a `CallError` the rollout still works, though some environments may have got the call.
        """
        call = EnvCall(method, args, kwargs or {})
        with blame_environment(self._name):
            self._call(call)
        self._must_reset = not self._has_stepped

    def drain_info(self) -> tuple[Sums, bool, Sums]:
        """Returns the sums over steps, whether any name was left out, and the sums over last steps."""
        return self.info.drain(), self.info.overflowed or self.final_info.overflowed, self.final_info.drain()

    def close(self) -> None:
        with blame_environment(self._name):
            self._resources.close()

    @abstractmethod
    def load(self, parameters: Parameters) -> None: ...

    @abstractmethod
    def _call(self, call: EnvCall) -> None: ...

    @abstractmethod
    def _reset(self) -> None:
        """Starts the first episodes again."""

    @abstractmethod
    def _collect(self, empty: Callable[..., Array]) -> Fragment: ...


class LockstepRollout(BaseRollout, Generic[Group]):
    """One policy acts for every environment at every step."""

    def __init__(self, env_name: str, stopwatch: Stopwatch) -> None:
        super().__init__(env_name, stopwatch)
        self._groups: list[Group] = []  # of environments that step together

    def _collect(self, empty: Callable[..., Array]) -> Fragment:
        rows = self._begin(empty)
        for group in self._groups:
            self._act(group, rows.start)
        for row in rows:
            for group in self._groups:
                self._observe(group, row)
                if row + 1 < rows.stop:
                    self._act(group, row + 1)
        return Fragment(self._version, self._cut(rows.stop))

    @abstractmethod
    def _begin(self, empty: Callable[..., Array]) -> range:
        """Starts a fragment, and returns the rows to fill."""

    @abstractmethod
    def _act(self, group: Group, row: int) -> None:
        """Chooses the group's actions, and starts its step."""

    @abstractmethod
    def _observe(self, group: Group, row: int) -> None:
        """Waits for the group's step to end, and stores its outcome."""

    @abstractmethod
    def _cut(self, row: int) -> Arrays:
        """Stores the current observations in `row`, and returns the fragment's columns."""


class Rollout(LockstepRollout[_EnvGroup]):
    """A rollout in NumPy arrays, on any kind of environment.

    Environments that step in the background come in two groups, so that one steps while the policy acts for
    the other. `position` runs from 0 for the first actor to 1 for the last.
    """

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        first_seed: int,
        stopwatch: Stopwatch,
        position: float = 0.0,
        actor_index: int = 0,
        host: Host = ONE_CORE,
    ) -> None:
        super().__init__(config.env, stopwatch)
        try:
            with blame_environment(self._name):
                for envs, share in open_batches(config, spaces, actor_index, host, self._resources):
                    obs, mask = envs.reset(first_seed + share.start)
                    slots = slice(share.start * spaces.slots_per_env, share.stop * spaces.slots_per_env)
                    self._groups.append(_EnvGroup(envs, slots, first_seed + share.start, obs, obs, mask))
            self._build_agent(config, spaces, first_seed, position)
        except BaseException:
            self.close()
            raise

    def _build_agent(self, config: Config, spaces: Spaces, first_seed: int, position: float) -> None:
        self._agent = agent = AgentSpec(config, spaces, acting_device=acting_device(config, spaces))
        self._buffer = RolloutBuffer(agent.fragment_spec, self._groups[0].envs.is_spread)
        self._window = Window(agent.views, agent.connectors, agent.slots)
        self._has_memory, self._slots = agent.remembers(self._window), np.arange(agent.slots)
        # The second number keeps this stream apart from that of the environment with the same seed.
        self._acting = agent.algorithm.acting(np.random.default_rng([first_seed, 1]), position)
        self._noise: CorrelatedNoise | None = None
        if isinstance(agent.algorithm, CorrelatesNoise) and agent.algorithm.noise_correlation(0):
            rng = np.random.default_rng([first_seed, 5])
            self._noise = CorrelatedNoise(agent.algorithm, agent.slots, spaces.layout.continuous, rng)
        self._self_play: SelfPlay | None = None
        if isinstance(self._acting, SearchingProtocol):
            envs = self._groups[0].envs
            assert isinstance(envs, LoopBatch), "the environments of a search are in this process"
            self._snapshots = self._resources.enter_context(closing(Snapshots(EnvSource.of(config).single)))
            rng = np.random.default_rng([first_seed, 2])
            self._new_lookahead = partial(Lookahead, agent, self._snapshots, envs.singles[0], rng)
            self._self_play = SelfPlay(self._acting, self._new_lookahead(), envs.singles)
        if config.record:
            # A search that explores has no known probabilities.
            log_prob = math.nan if self._self_play else None
            self.recorder = EpisodeRecorder(
                config, spaces, agent, self._acting, log_prob, config.record_every, first_seed
            )

    def load(self, parameters: Parameters) -> None:
        if parameters.version != self._version:
            self._acting.load(parameters.weights.named())
            self._agent.load_statistics(parameters.statistics)
            if self._noise:
                self._noise.load(parameters.version)
            if self._version < 0:  # only now do the connectors have the learner's state
                for group in self._groups:
                    group.obs = self._agent.connectors.record(group.obs, group.slots)
                if self._self_play and not parameters.version:
                    self._self_play.skip_first_check()
            self._version = parameters.version

    def _call(self, call: EnvCall) -> None:
        for group in self._groups:
            group.envs.call(call)
        if self._self_play:
            self._snapshots.call(call)
            self._self_play.replace_lookahead(self._new_lookahead())

    def _reset(self) -> None:
        self._agent.connectors.clear(ALL)
        for group in self._groups:
            group.raw_obs, group.mask = group.envs.reset(group.first_seed)
            group.obs = self._agent.connectors.record(group.raw_obs, group.slots)

    def _begin(self, empty: Callable[..., Array]) -> range:
        return self._buffer.begin([group.obs for group in self._groups], empty)

    def _cut(self, row: int) -> Arrays:
        for group in self._groups:
            self._buffer.write(row, group.slots, group.obs)
            group.envs.drain_info(self.info, self.final_info)
        return self._buffer.cut()

    def _act(self, group: _EnvGroup, row: int) -> None:
        slots, mask = group.slots, {} if group.mask is None else {MASK: group.mask}
        inputs = self._window.inputs(group.obs, slots) | mask
        if self._noise:
            inputs |= self._noise.step(slots)
        chosen = (self._self_play or self._acting).explore(inputs)
        actions = self._agent.action_connectors.action(chosen["action"], slots)
        if self.recorder:
            self.recorder.note_choice(self._slots[slots], group.raw_obs, inputs, chosen, actions)
        chosen.pop(UNCLIPPED_ACTION, None)
        self._buffer.write(row, slots, group.obs | mask | chosen)
        self._stopwatch.lap("policy")
        group.envs.send(actions)

    def _observe(self, group: _EnvGroup, row: int) -> None:
        step, slots, connectors = group.envs.receive(), group.slots, self._agent.connectors
        self._buffer.write(row, slots, outcome := step.outcome())
        if self.recorder:
            self.recorder.note_outcome(outcome, step.final_obs)
        if step.is_restart:
            self._buffer.note_restart(row)
            if self._noise:
                self._noise.restart(slots)
            if self.recorder:
                self.recorder.abandon_episodes()
        if self._self_play:
            self._self_play.note(step)
        if step.final_obs is not None:
            ended = self._slots[slots][np.logical_or(step.terminated, step.truncated)]
            self._buffer.note_ends(row, connectors.record(step.final_obs, ended))
            if self._noise:
                self._noise.restart(ended)
            if step.success is not None:
                self._buffer.write(row, slots, {"episode_success": step.success})
        if self._has_memory:
            self._advance_memory(row, slots, step)
        group.raw_obs, group.obs, group.mask = step.obs, connectors.record(step.obs, slots), step.mask
        self._stopwatch.lap("env")

    def _advance_memory(self, row: int, slots: slice, step: BatchStep) -> None:
        """Moves the views on by a step, and clears what ended episodes have left in views and connectors."""
        window, arrays = self._window, self._buffer.arrays
        window.note({name: arrays[name][row, slots] for name in window.noted}, slots)
        window.advance(slots)
        over = self._slots[slots][np.logical_or(step.terminated, step.truncated) | np.logical_not(step.valid)]
        if len(over):
            for memory in (window, self._agent.connectors, self._agent.action_connectors):
                memory.clear(over)


def acting_device(config: Config, spaces: Spaces) -> str:
    """Returns the device for an actor's policy. Choosing the CPU does not import torch."""
    if config.actor_device == "cpu" or (config.actor_device == "auto" and not _is_gpu_faster(config, spaces)):
        return "cpu"
    from distrl.compute.device import choose_device

    return choose_device(config.actor_device, "actor_device")


def _is_gpu_faster(config: Config, spaces: Spaces) -> bool:
    if config.deterministic:  # a run that must repeat cannot depend on the machine
        return False
    if config.network.encoder != "none":
        return True
    inputs = AgentSpec(config, spaces, 1).views.inputs.acting
    rows = config.envs_per_actor * spaces.slots_per_env
    return rows * dense_weights(config.network, inputs, spaces.layout.size) >= _MIN_GPU_PRODUCTS
