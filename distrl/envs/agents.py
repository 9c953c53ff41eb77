"""Steps PettingZoo parallel environments as a batch, with a slot for each possible agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.core.specs import Array, Arrays, take
from distrl.envs.batch import BatchReset, BatchStep, EnvBatch
from distrl.envs.calls import EnvCall
from distrl.envs.info import InfoSums
from distrl.envs.masks import require_no_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import StepError, checked_reset, transposed_steps, unbatched


class AgentGroup:
    """One parallel environment, and the observations of its living agents.

    Some environments keep an agent in `agents` after its end, and still look up its action. Such an agent
    gets its last action again. It counts as living again once it has left and returned, or its flags are
    cleared.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observations: dict[Any, Any] = {}
        self.infos: dict[Any, Any] = {}
        self._finished: dict[Any, Any] = {}  # the last action of each agent that has ended, but is listed

    def reset(self, seed: int | None = None) -> None:
        self._finished = {}
        self._observe(*checked_reset(self.env.reset(seed=seed)))
        if not self.observations:
            raise StepError("reset() left `agents` empty")

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, tuple[Any, ...]]:
        """Returns a Gymnasium step for each agent that acted. One that has vanished has terminated."""
        sent = dict(actions)
        if self._finished:  # they get their last actions again, in the order of `agents`
            known = self._finished | sent
            sent = {agent: known[agent] for agent in self.env.agents}
        result = self.env.step(sent)
        if not (
            isinstance(result, tuple) and len(result) == 5 and all(isinstance(x, Mapping) for x in result)
        ):
            raise StepError("step() must return five dicts by agent: observations, rewards, ..., infos")
        observations, rewards, terminations, truncations, infos = result
        living, steps = set(self.env.agents), {}
        for agent in actions:
            truncated = truncations.get(agent, False)
            terminated = terminations.get(agent, False) or (agent not in living and not truncated)
            seen = observations.get(agent, self.observations[agent])
            steps[agent] = seen, rewards.get(agent, 0.0), terminated, truncated, infos.get(agent, {})
            if (terminated or truncated) and agent in living:
                self._finished[agent] = actions[agent]
        for agent in self._finished.keys() - actions.keys():
            is_back = agent in observations and not (terminations.get(agent, True) or truncations.get(agent))
            if is_back or agent not in living:
                del self._finished[agent]
        self._observe(observations, infos)
        return steps

    def _observe(self, observations: Any, infos: Mapping[Any, Any]) -> None:
        living = [agent for agent in self.env.agents if agent not in self._finished]
        for agent in living:
            if not isinstance(observations, Mapping) or agent not in observations:
                raise StepError(f"{agent!r} is in `agents`, but has no observation")
        self.observations = {agent: observations[agent] for agent in living}
        self.infos = {agent: infos.get(agent, {}) for agent in living}


class AgentBatch(EnvBatch):
    """Treats each agent's life as an episode. While an agent is absent, its slot is not valid."""

    def __init__(self, singles: list[Any], reader: StepReader) -> None:
        self._groups = [AgentGroup(env) for env in singles]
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
            final_obs = self._reader.observations.after_step(last, terminated[ended], before)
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

    def _observe(self, ended: int = 0) -> BatchReset:
        """Reads the living agents. An empty slot keeps a real observation, which any connector takes."""
        self._living = slots = [
            self._slot(index, agent)
            for index, group in enumerate(self._groups)
            for agent in group.observations
        ]
        observations = [one for group in self._groups for one in group.observations.values()]
        infos = [one for group in self._groups for one in group.infos.values()]
        seen = self._reader.observations.listed(observations)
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
