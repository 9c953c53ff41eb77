"""Steps PettingZoo parallel environments as a batch, with a slot for each possible agent."""

from typing import Any

import numpy as np

from distrl.core.specs import CENTRAL, Array, Arrays, take
from distrl.envs.batch import BatchReset, BatchStep, EnvBatch
from distrl.envs.calls import EnvCall
from distrl.envs.groups import ParallelGroup
from distrl.envs.info import InfoSums
from distrl.envs.masks import require_no_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import StepError, transposed_steps, unbatched


class AgentBatch(EnvBatch):
    """Treats each agent's life as an episode. While an agent is absent, its slot is not valid."""

    def __init__(self, singles: list[Any], reader: StepReader) -> None:
        self._groups = [ParallelGroup(env, reader.central) for env in singles]
        self._reader = reader
        self.info, self.final_info = InfoSums(), InfoSums()
        self._positions = {name: position for position, name in enumerate(reader.agents)}
        self._slots = len(singles) * len(self._positions)
        self._living: list[int] = []  # the slots whose agents act next
        self._obs: Arrays = {}

    def reset(self, first_seed: int) -> BatchReset:
        for index, group in enumerate(self._groups):
            group.reset(first_seed + index)
        return self._observe()

    def receive(self) -> BatchStep:
        chosen, acted = list(unbatched(self._actions)), self._living
        results: list[tuple[Any, ...]] = []
        for index, group in enumerate(self._groups):
            actions = {agent: chosen[self._slot(index, agent)] for agent in group.observations}
            results += group.step(actions).values()
        observations, reward, terminated, truncated, infos = transposed_steps(results)
        self.info.add_each(infos)
        if self._reader.refuses_late_mask:
            require_no_mask(infos)
        ended = sorted(np.flatnonzero(terminated | truncated).tolist(), key=acted.__getitem__)
        final_obs = success = None
        if ended:
            slots = np.array(acted)[ended]
            success = self._read_final_infos([infos[one] for one in ended], slots, self._slots)
            last, before = [observations[one] for one in ended], take(self._obs, slots)
            final_obs = self._reader.observations.after_step(last, terminated[ended], before) | self._central(
                slots
            )
        signals = self._reader.listed_signals(infos)

        def spread(values: Array) -> Array:
            full = np.zeros(self._slots, values.dtype)
            full[acted] = values
            return full

        for group in self._groups:
            if not group.observations:
                group.reset()
        reward, terminated, truncated = spread(reward), spread(terminated), spread(truncated)
        valid = spread(np.ones(len(acted), bool))
        signals = {name: spread(values) for name, values in signals.items()}
        start = self._observe(len(ended))
        return BatchStep(*start, reward, terminated, truncated, valid, final_obs, signals, False, success)

    def call(self, call: EnvCall) -> None:
        for group in self._groups:
            call.apply(group.env)

    def close(self) -> None:
        for group in self._groups:
            group.env.close()

    def _slot(self, index: int, agent: Any) -> int:
        if str(agent) not in self._positions:
            raise StepError(f"the agent {agent!r} is not in `possible_agents`")
        return index * len(self._positions) + self._positions[str(agent)]

    def _central(self, slots: Array) -> Arrays:
        if not self._reader.central:
            return {}
        return {CENTRAL: np.array([group.central for group in self._groups])[slots // len(self._positions)]}

    def _observe(self, ended: int = 0) -> BatchReset:
        """Reads the living agents. An empty slot keeps a real observation, which any connector takes."""
        self._living = slots = [
            self._slot(index, agent)
            for index, group in enumerate(self._groups)
            for agent in group.observations
        ]
        observations = [one for group in self._groups for one in group.observations.values()]
        infos = [one for group in self._groups for one in group.infos.values()]
        seen = self._reader.observations.listed(observations) | self._central(np.array(slots))
        if self._reader.precision.is_on:
            self._reader.precision.add(observations, ended)
        self._obs = take(self._obs, np.arange(self._slots)) or take(seen, np.zeros(self._slots, int))
        for name, values in seen.items():
            self._obs[name][slots] = values
        legal = self._reader.listed_masks([None] * len(slots), observations, infos)
        if legal is None:
            return BatchReset(self._obs, None)
        mask = np.ones((self._slots, legal.shape[1]), bool)
        mask[slots] = legal
        return BatchReset(self._obs, mask)
