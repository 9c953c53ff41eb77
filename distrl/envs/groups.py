"""Gives parallel environments, turn-based ones and games one interface: who acts next, and whose step ended.

An agent's step lasts from its action until it is due to act again, or its episode is over. The step's reward
is all that the agent was given in between.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from distrl.core.specs import PLAYERS, Array
from distrl.envs.results import StepError, checked_reset, scalar
from distrl.envs.wrappers import is_turn_based

Central = tuple[str, int]  # the source and size of a central critic's input


class AgentStep(NamedTuple):
    """As a Gymnasium environment returns it."""

    observation: Any
    reward: float
    terminated: Any
    truncated: Any
    info: Any


class Turn(NamedTuple):
    """An agent that is due to act."""

    number: int  # of its environment, among those that are played together
    env: Any
    agent: Any
    observation: Any
    info: Any
    reward: float | None  # of its last step; None at the start of its episode


class AgentGroup(ABC):
    """The agents of one environment. The environment's episode is over when none has an observation."""

    def __init__(self, env: Any, central: Central | None = None) -> None:
        self.env, self._central = env, central
        self.observations: dict[Any, Any] = {}  # of the agents that act next
        self.infos: dict[Any, Any] = {}
        self.returns: dict[Any, float] = {}  # since the reset, also of an agent that has never acted
        self.central: Array = np.zeros(0, np.float32)  # what a central critic sees now
        self._rewards: dict[Any, float] = {}  # of the last step of each agent whose episode goes on

    def reset(self, seed: int | None = None) -> None:
        self.returns, self._rewards = {}, {}
        self._reset(seed)
        if not self.observations:
            raise StepError("reset() left `agents` empty")

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, AgentStep]:
        """Takes an action for each agent that has an observation, and returns the steps that have ended."""
        steps = self._step(actions)
        for agent, (_, reward, terminated, truncated, _) in steps.items():
            self._rewards[agent] = reward
            if terminated or truncated:
                del self._rewards[agent]
        return steps

    def turns(self, number: int = 0) -> list[Turn]:
        return [
            Turn(number, self.env, agent, observation, self.infos[agent], self._rewards.get(agent))
            for agent, observation in self.observations.items()
        ]

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _step(self, actions: Mapping[Any, Any]) -> dict[Any, AgentStep]: ...

    def _paid(self, agent: Any, given: Any) -> float:
        """Adds a reward to the agent's return, and returns it as a number."""
        if not math.isfinite(reward := scalar(given, "a reward")):
            raise StepError(f"a reward is {'NaN' if math.isnan(reward) else 'infinite'}")
        self.returns[agent] = self.returns.get(agent, 0.0) + reward
        return reward

    def _note_central(self, observe: Any, present: Any) -> None:
        """`observe(agent)` gives the observation of each agent that is `present`. The others are zeros."""
        assert self._central
        env, (source, size) = self.env, self._central
        if source == "observations":
            pieces = [
                _flat(env.observation_space(agent), observe(agent) if agent in present else None)
                for agent in env.possible_agents
            ]
            self.central = np.concatenate(pieces)
            return
        self.central = read_state(env)
        if len(self.central) != size or not np.isfinite(self.central).all():
            raise StepError(
                f"state() should be {size} finite numbers. To do without it, set central_critic=false"
            )


def _flat(space: gym.Space[Any], observation: Any) -> Array:
    """Zeros for an observation that is missing or malformed, which its own agent's policy will report."""
    size = gym.spaces.flatdim(space)
    with suppress(LookupError, TypeError, ValueError):
        if observation is not None:
            flat = np.asarray(gym.spaces.flatten(space, observation), np.float32).reshape(size)
            return np.where(np.isfinite(flat), flat, np.float32(0))
    return np.zeros(size, np.float32)


def read_state(env: Any) -> Array:
    if not (state := np.array(env.state(), np.float32)).size or not state.ndim:
        raise StepError("state() should return an array of numbers")
    return state.ravel()


class ParallelGroup(AgentGroup):
    """A PettingZoo parallel environment, whose living agents all act at once.

    Some environments keep an agent in `agents` after its end, and still look up its action. Such an agent
    gets its last action again. It counts as living again once it has left and returned, or its flags are
    cleared.
    """

    def _reset(self, seed: int | None) -> None:
        self._finished: dict[Any, Any] = {}  # the last action of each agent that has ended, but is listed
        self._observe(*checked_reset(self.env.reset(seed=seed)))
        if self._central:
            self._note_central(self.observations.get, self.observations)

    def _step(self, actions: Mapping[Any, Any]) -> dict[Any, AgentStep]:
        """An agent that has vanished has terminated."""
        sent = actions = {agent: actions[agent] for agent in self.observations}
        if self._finished:  # they get their last actions again, in the order of `agents`
            known = self._finished | sent
            sent = {agent: known[agent] for agent in self.env.agents}
        result = self.env.step(dict(sent))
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
            reward = self._paid(agent, rewards.get(agent, 0.0))
            steps[agent] = AgentStep(seen, reward, terminated, truncated, infos.get(agent, {}))
            if (terminated or truncated) and agent in living:
                self._finished[agent] = actions[agent]
        for agent in self._finished.keys() - actions.keys():
            is_back = agent in observations and not (terminations.get(agent, True) or truncations.get(agent))
            if is_back or agent not in living:
                del self._finished[agent]
        self._observe(observations, infos)
        if self._central:  # the observation of an agent that has terminated may be anything
            present = {
                agent: step.observation for agent, step in steps.items() if not step.terminated
            } | self.observations
            if present:
                self._note_central(present.get, present)
        return steps

    def _observe(self, observations: Any, infos: Mapping[Any, Any]) -> None:
        living = [agent for agent in self.env.agents if agent not in self._finished]
        for agent in living:
            if not isinstance(observations, Mapping) or agent not in observations:
                raise StepError(f"{agent!r} is in `agents`, but has no observation")
        self.observations = {agent: observations[agent] for agent in living}
        self.infos = {agent: infos.get(agent, {}) for agent in living}


class TurnGroup(AgentGroup):
    """A PettingZoo environment whose agents take turns. Its `last()` sums an agent's rewards since it acted.

    What an agent is given before its first action is added to the reward of that action.
    """

    def _reset(self, seed: int | None) -> None:
        self._waiting: dict[Any, Any] = {}  # the observation that each agent has acted on
        self._early: dict[Any, float] = {}
        self.env.reset(seed=seed)
        self._advance()

    def _step(self, actions: Mapping[Any, Any]) -> dict[Any, AgentStep]:
        ((agent, action),) = actions.items()
        self._waiting[agent] = self.observations[agent]
        self.env.step(action)
        return self._advance()

    def _advance(self) -> dict[Any, AgentStep]:
        """Retires the agents that are done, until a living one has its turn."""
        env, steps, retired = self.env, dict[Any, AgentStep](), set()
        self.observations, self.infos = {}, {}
        if self._central and (present := [one for one in env.agents if not env.terminations[one]]):
            self._note_central(env.observe, present)
        while env.agents:
            agent = env.agent_selection
            observation, given, terminated, truncated, info = env.last()
            if (terminated or truncated) and agent in retired:
                raise StepError(f"{agent!r} is done, but step(None) did not remove it from `agents`")
            reward = self._paid(agent, given) + self._early.pop(agent, 0.0)
            if agent in self._waiting:
                del self._waiting[agent]
                # The next agent's observation may be written into the same array.
                kept = copy.deepcopy(observation) if truncated else observation
                steps[agent] = AgentStep(kept, reward, terminated, truncated, info)
            elif not (terminated or truncated):
                self._early[agent] = reward
            if not (terminated or truncated):
                self.observations, self.infos = {agent: observation}, {agent: info}
                break
            retired.add(agent)
            env.step(None)
        for agent in self._waiting.keys() - set(env.agents) if self._waiting else ():  # they have vanished
            reward = self._paid(agent, env._cumulative_rewards.get(agent, 0.0)) + self._early.pop(agent, 0.0)
            steps[agent] = AgentStep(self._waiting.pop(agent), reward, True, False, {})
        return steps


class GameGroup(AgentGroup):
    """A `Game`, which both players step. Its rewards are the first player's, and the second's negated."""

    def _reset(self, seed: int | None) -> None:
        self._waiting: dict[str, Any] = {}  # the observation that each player has acted on
        self._earned = dict.fromkeys(PLAYERS, 0.0)  # since its last step ended
        self._offer(*checked_reset(self.env.reset(seed=seed)))

    def _step(self, actions: Mapping[Any, Any]) -> dict[Any, AgentStep]:
        ((mover, action),) = actions.items()
        self._waiting[mover] = self.observations[mover]
        observation, reward, terminated, truncated, info = self.env.step(action)
        for player, sign in zip(PLAYERS, (1, -1), strict=True):
            self._earned[player] += self._paid(player, sign * reward)
        self._offer(observation, info)
        # A game shows its position only to the player to move.
        seen, steps = self._waiting | self.observations, {}
        for player in PLAYERS if terminated or truncated else self.observations:
            if player in self._waiting:
                steps[player] = AgentStep(seen[player], self._earned[player], terminated, truncated, info)
                del self._waiting[player]
                self._earned[player] = 0.0
        if terminated or truncated:
            self.observations, self.infos = {}, {}
        return steps

    def _offer(self, observation: Any, info: Any) -> None:
        player = PLAYERS[self.env.unwrapped.side < 0]
        self.observations, self.infos = {player: observation}, {player: info}


def open_group(env: Any, central: Central | None = None) -> AgentGroup:
    kind = GameGroup if isinstance(env, gym.Env) else TurnGroup if is_turn_based(env) else ParallelGroup
    return kind(env, central)
