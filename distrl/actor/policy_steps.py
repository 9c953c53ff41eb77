"""Acts for the agents of one policy that is being trained, and stores their steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrl.actor.agent_buffer import AgentBuffer
from distrl.actor.buffer import buffer_rows
from distrl.actor.rollout import acting_device
from distrl.agent.spec import AgentSpec
from distrl.config.policies import PolicySpec
from distrl.connectors.window import Window
from distrl.core.interfaces import UNCLIPPED_ACTION
from distrl.core.specs import CENTRAL, MASK, Array, Arrays, take
from distrl.envs.groups import AgentGroup, AgentStep, Turn
from distrl.envs.info import InfoSums, success_of
from distrl.envs.masks import require_no_mask
from distrl.envs.results import transposed_steps, unbatched
from distrl.exploration.correlated import CorrelatedNoise, CorrelatesNoise


class PolicySteps:
    """Each of the policy's agents in each environment has a slot. A step is `see`, `act`, then `end`."""

    def __init__(
        self, policy: PolicySpec, groups: Sequence[AgentGroup], rng: np.random.Generator, position: float
    ) -> None:
        config, spaces = policy.config, policy.spaces
        self.policy, self._groups = policy, groups
        self._agent = agent = AgentSpec(config, spaces, acting_device=acting_device(config, spaces))
        self._reader, self._acting = agent.reader, agent.algorithm.acting(rng, position)
        self._reader.precision.is_on = True
        self._positions = {name: position for position, name in enumerate(spaces.agents)}
        self._buffer = AgentBuffer(spec := agent.fragment_spec)
        self.rows = buffer_rows(spec)[1]
        self._window = Window(agent.views, agent.connectors, agent.slots)
        self._has_memory = agent.remembers(self._window)
        self._noise: CorrelatedNoise | None = None
        if isinstance(agent.algorithm, CorrelatesNoise) and agent.algorithm.noise_correlation(0):
            self._noise = CorrelatedNoise(agent.algorithm, agent.slots, spaces.layout.continuous, rng)

        def zeros(specs: Any) -> Arrays:
            return {name: np.zeros((agent.slots, *one.shape), one.dtype) for name, one in specs.items()}

        # Of each slot's step under way: its observation as read and as stored, then its mask and choice.
        self._raw, self._obs, self._columns = map(
            zeros, (agent.reader.batch_columns, spec.observations, spec.columns)
        )
        self._chosen: list[str] = []  # the names of the columns that `explore` has given
        self._ended = 0  # episodes since the last `see`

    @property
    def is_full(self) -> Array:
        """[env]: whether one of its agents has no row left in this fragment."""
        return np.asarray(self._buffer.is_full.reshape(len(self._groups), -1).any(1))

    def load(self, weights: Arrays, statistics: Arrays, version: int) -> None:
        self._acting.load(weights)
        self._agent.load_statistics(statistics)
        if self._noise:
            self._noise.load(version)

    def start(self, empty: Callable[..., Array]) -> None:
        self._buffer.start(self._obs, empty)
        self._row = int(self._buffer.next_rows[0])

    def finish(self) -> Arrays:
        return self._buffer.finish(self._obs)

    def see(self, turns: Sequence[Turn]) -> None:
        """Takes the observations of agents that have become due to act."""
        numbers, envs, agents, observations, infos, _ = zip(*turns, strict=True)
        slots, reader = self._slots(numbers, agents), self._reader
        raw = reader.observations.listed(observations) | self._central(numbers)
        if reader.precision.is_on:
            reader.precision.add(observations, self._ended)
            self._ended = 0
        _put(self._raw, slots, raw)
        _put(self._obs, slots, self._agent.connectors.record(raw, slots))
        if (mask := reader.listed_masks(envs, observations, infos)) is not None:
            self._columns[MASK][slots] = mask

    def __call__(self, turns: Sequence[Turn]) -> list[Any]:
        """Acts for agents that it has seen. This makes it a `Player`."""
        slots = self._slots([one.number for one in turns], [one.agent for one in turns])
        mask = {MASK: self._columns[MASK][slots]} if self._reader.masks else {}
        inputs = self._window.inputs(take(self._obs, slots), slots) | mask
        if self._noise:
            inputs |= self._noise.step(slots)
        chosen = self._acting.explore(inputs)
        chosen.pop(UNCLIPPED_ACTION, None)
        _put(self._columns, slots, chosen)
        self._chosen = [*chosen, *mask]
        return list(unbatched(self._agent.action_connectors.action(chosen["action"], slots)))

    def end(self, ended: Sequence[tuple[int, Any, AgentStep]], info: InfoSums, final_info: InfoSums) -> None:
        """Stores steps that have ended, each with the number of its environment and its agent."""
        numbers, agents, steps = zip(*ended, strict=True)
        slots, reader, connectors = self._slots(numbers, agents), self._reader, self._agent.connectors
        observations, reward, terminated, truncated, infos = transposed_steps(steps)
        info.add_each(infos)
        if self.policy.config.refuse_late_mask:
            require_no_mask(infos)
        columns = {name: self._columns[name][slots] for name in self._chosen} | reader.listed_signals(infos)
        columns |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        columns["valid"] = np.ones(len(slots), bool)
        if self._has_memory:
            self._window.note(columns, slots)
            self._window.advance(slots)
        if rows := np.flatnonzero(terminated | truncated).tolist():
            columns["episode_success"] = np.array([success_of(one) for one in infos])
        self._buffer.add(slots, take(self._obs, slots) | columns)
        if rows:
            over, self._ended = slots[rows], self._ended + len(rows)
            final_info.add_each([infos[row] for row in rows])
            last = [observations[row] for row in rows]
            raw = reader.observations.after_step(last, terminated[rows], take(self._raw, over))
            raw |= self._central([numbers[row] for row in rows])
            self._buffer.add_ends(over, connectors.record(raw, over))
            self.forget(over)

    def skip_idle(self) -> None:
        """Gives an invalid row to each slot that lags, so that a row is one step of all the environments."""
        self._row += 1
        if len(idle := np.flatnonzero(self._buffer.next_rows < self._row)):
            self._buffer.add(idle, take(self._obs, idle))

    def forget(self, slots: Any) -> None:
        """Clears what the slots' episodes have left in views, connectors and noise."""
        if self._noise:
            self._noise.restart(slots)
        if self._has_memory:
            for memory in (self._window, self._agent.connectors, self._agent.action_connectors):
                memory.clear(slots)

    def _slots(self, numbers: Sequence[int], agents: Sequence[Any]) -> Array:
        positions, count = self._positions, len(self._positions)
        return np.array(
            [number * count + positions[str(one)] for number, one in zip(numbers, agents, strict=True)]
        )

    def _central(self, numbers: Sequence[int]) -> Arrays:
        return (
            {CENTRAL: np.array([self._groups[one].central for one in numbers])}
            if self._reader.central
            else {}
        )


def _put(arrays: Arrays, slots: Array, values: Arrays) -> None:
    for name, one in values.items():
        arrays[name][slots] = one
