"""PettingZoo parallel environments as a batch, with a slot for each agent that can appear."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distrl.core.specs import Array, Arrays, take
from distrl.envs.batch import BatchReset, BatchStep, EnvBatch
from distrl.envs.info import InfoSums
from distrl.envs.masks import require_no_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import StepError, checked_start, transposed_steps, unbatched


class AgentGroup:
    """One parallel environment, and what its living agents see.

    Some environments keep an agent in `agents` after its end, and still look up its action. It gets its last
    one again, and is not living until it has left and returned, or the environment takes its flags back.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observations: dict[Any, Any] = {}
        self.infos: dict[Any, Any] = {}
        self._finished: dict[Any, Any] = {}  # with their last actions

    def reset(self, seed: int | None = None) -> None:
        self._finished = {}
        self._look(*checked_start(self.env.reset(seed=seed)))
        if not self.observations:
            raise StepError("reset() left `agents` empty")

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, tuple[Any, ...]]:
        """For each agent that acted, a step as Gymnasium gives it. One that vanishes has terminated."""
        result = self.env.step(self._with_finished(actions) if self._finished else dict(actions))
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
        self._look(observations, infos)
        return steps

    def _with_finished(self, actions: Mapping[Any, Any]) -> dict[Any, Any]:
        """In the order of `agents`."""
        given = {**self._finished, **actions}
        return {agent: given[agent] for agent in self.env.agents}

    def _look(self, observations: Any, infos: Mapping[Any, Any]) -> None:
        living = [agent for agent in self.env.agents if agent not in self._finished]
        if missing := [
            agent for agent in living if not isinstance(observations, Mapping) or agent not in observations
        ]:
            raise StepError(f"{missing[0]!r} is in `agents`, but has no observation")
        self.observations = {agent: observations[agent] for agent in living}
        self.infos = {agent: infos.get(agent, {}) for agent in living}


class _Seat(NamedTuple):
    slot: int
    party: AgentGroup
    agent: Any


class AgentBatch(EnvBatch):
    """An agent's life is an episode. Its slot is not valid while it is away."""

    def __init__(self, singles: list[Any], reader: StepReader) -> None:
        self.singles = singles
        self._parties = [AgentGroup(env) for env in self.singles]
        self._reader = reader
        self._info = InfoSums()
        self._places = {name: place for place, name in enumerate(reader.agents)}
        self._slots = len(singles) * len(self._places)
        self._seats: list[_Seat] = []
        self._obs: Arrays = {}

    def reset(self, first_seed: int) -> BatchReset:
        for index, party in enumerate(self._parties):
            party.reset(first_seed + index)
        return self._look()

    def receive(self) -> BatchStep:
        chosen, acted = list(unbatched(self._actions)), [seat.slot for seat in self._seats]
        results: list[tuple[Any, ...]] = []
        for index, party in enumerate(self._parties):
            results += party.step(
                {agent: chosen[self._slot(index, agent)] for agent in party.observations}
            ).values()
        observations, reward, terminated, truncated, infos = transposed_steps(results)
        self._info.add_each(infos)
        if self._reader.refuses_late_mask:
            require_no_mask(infos)
        ended = sorted(np.flatnonzero(terminated | truncated).tolist(), key=acted.__getitem__)
        final_obs = None
        if ended:
            last, before = [observations[one] for one in ended], take(self._obs, np.array(acted)[ended])
            final_obs = self._reader.observations.after_step(last, terminated[ended], before)
        signals = self._reader.listed_signals(infos)

        def spread(values: Array) -> Array:
            full = np.zeros(self._slots, values.dtype)
            full[acted] = values
            return full

        for party in self._parties:
            if not party.observations:
                party.reset()
        reward, terminated, truncated, valid = map(
            spread, (reward, terminated, truncated, np.ones(len(acted), bool))
        )
        signals = {name: spread(values) for name, values in signals.items()}
        return BatchStep(*self._look(len(ended)), reward, terminated, truncated, valid, final_obs, signals)

    def close(self) -> None:
        for party in self._parties:
            party.env.close()

    def _slot(self, index: int, agent: Any) -> int:
        if str(agent) not in self._places:
            raise StepError(f"the agent {agent!r} is not in `possible_agents`")
        return index * len(self._places) + self._places[str(agent)]

    def _look(self, ended: int = 0) -> BatchReset:
        """An empty slot keeps a real observation, which every connector can take."""
        self._seats = [
            _Seat(self._slot(index, agent), party, agent)
            for index, party in enumerate(self._parties)
            for agent in party.observations
        ]
        slots = [seat.slot for seat in self._seats]
        observations = [party.observations[agent] for _, party, agent in self._seats]
        infos = [party.infos[agent] for _, party, agent in self._seats]
        seen = self._reader.observations.listed(observations)
        if self._reader.rounding.is_on:
            self._reader.rounding.add(observations, ended)
        self._obs = take(self._obs, np.arange(self._slots)) or take(seen, np.zeros(self._slots, int))
        for name, values in seen.items():
            self._obs[name][slots] = values
        legal = self._reader.listed_masks([None] * len(slots), observations, infos)
        if legal is None:
            return BatchReset(self._obs, None)
        mask = np.ones((self._slots, legal.shape[1]), bool)
        mask[slots] = legal
        return BatchReset(self._obs, mask)
