"""A trained policy, for use outside training."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distrl.agent.episode_memory import EpisodeMemory
from distrl.agent.given_steps import GivenSteps, by_agent, is_batch, rows
from distrl.agent.loading import EditedCheckpoint, load_parts
from distrl.agent.policy_outputs import CriticInput, PolicyOutputs
from distrl.agent.search.policy import SearchPolicy, require_simulations
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError, blame_environment, suggest
from distrl.core.imports import require_numba
from distrl.core.interfaces import SearchingProtocol, ValuingProtocol
from distrl.core.specs import ALL, CRITIC, MASK, Array, Arrays
from distrl.envs.masks import find_mask
from distrl.envs.nested import to_numpy
from distrl.envs.observations import ObservationReader
from distrl.envs.results import StepError, scalars, unbatched
from distrl.networks.shapes import MEMORY

if TYPE_CHECKING:
    from torch import Tensor, nn


class _Query(NamedTuple):
    """A call that asks about the next observation of some episodes, and leaves their memory as it is."""

    steps: GivenSteps
    memory: EpisodeMemory  # a copy, with a slot for each row
    actions: Sequence[Any] | None
    agents: list[Any] | None  # if the observations came by agent
    is_batch: bool

    def shaped(self, answer: Any) -> Any:
        """Gives an answer [row, ...], or a tuple of them, the form that the observations had."""
        if self.is_batch:
            return answer
        each = list(zip(*answer, strict=True)) if isinstance(answer, tuple) else answer
        each = each.tolist() if isinstance(each, np.ndarray) and each.ndim == 1 else each
        return each[0] if self.agents is None else dict(zip(self.agents, each, strict=True))


class Policy:
    """A trained policy that turns raw observations into the environment's actions.

    Get one from `distrl.load_policy`. It runs on the CPU, and applies the run's connectors with their
    statistics frozen.

    Attributes:
        connectors: The pipeline that observations pass through. You can inspect and edit it.
        action_connectors: The pipeline that actions pass through.

    Example:
        ```python
        policy = distrl.load_policy("runs/cartpole")
        observation, info = env.reset()
        policy.reset()
        action = policy.act(observation, info)
        ```
    """

    _reads_critic_keys = False  # a subclass that records needs the whole observation

    def __init__(
        self, checkpoint: Checkpoint, stochastic: bool, seed: int | None, env_may_differ: bool = True
    ) -> None:
        spaces = checkpoint.spaces
        self._rng = rng = np.random.default_rng(seed)
        parts, acting = load_parts(checkpoint, spaces.slots_per_env, rng, self._reads_critic_keys)
        self._parts, self._acting = parts, acting
        read = spaces if self._reads_critic_keys else spaces.without(checkpoint.config.critic_keys)
        named = read.named_parts(parts.reader.mask_source == "observation")
        self._observations = ObservationReader(named)
        self._first_part = max(named.values(), key=lambda part: part.column.size > 0)
        self.connectors, self.action_connectors = parts.connectors, parts.action_connectors
        self._config, self._is_stochastic = checkpoint.config, stochastic
        critic = parts.algorithm.critic_state(checkpoint.learning) or checkpoint.critic
        self._checkpoint = replace(checkpoint, learning={}, critic=critic)
        self._outputs, network = PolicyOutputs(self._checkpoint, parts), checkpoint.config.network
        state = parts.views.inputs.acting.get(MEMORY)
        shares_memory = network.shared or (state and state.size == 2 * network.memory)
        has_critic_input = checkpoint.config.critic_keys or checkpoint.config.central_critic
        self._has_recurrent_critic = bool(has_critic_input and network.memory and not shares_memory)
        self._search_policy: SearchPolicy | None = None
        if isinstance(acting, SearchingProtocol):
            self._search_policy = SearchPolicy(checkpoint, parts, acting, rng, env_may_differ)
        self._slots = {name: slot for slot, name in enumerate(spaces.agents)}
        self._memory = EpisodeMemory(parts)
        self._batch_memory: EpisodeMemory | None = None  # of `act_batch`

    def reset(self, agent: Any = None) -> None:
        """Clear the policy's memory of the episode. Call this at the start of each episode.

        Args:
            agent: With several agents, the name of the one that starts again. By default, all of them do.
        """
        self._memory.clear(ALL if agent is None else np.array([self._slot(agent)]))
        if self._search_policy:
            self._search_policy.reset()

    def search(
        self,
        env: Any,
        observation: Any = None,
        info: Any = None,
        *,
        reward: Any = None,
        simulations: int | None = None,
    ) -> Any:
        """Choose an action by tree search from the environment's current state.

        This needs a policy that was trained with AlphaZero. A game needs only `env`.

        Args:
            env: The environment to search in. Its state does not change.
            observation: The observation from its last step or reset.
            info: The info from its last step or reset.
            reward: The reward from its last step.
            simulations: The number of simulations. It defaults to the number in training. With 0, the network
                acts alone.

        Returns:
            An action to pass to `env.step`.

        Raises:
            InputError: The policy cannot search, or the environment does not fit it.
        """
        if self._search_policy is None:
            raise InputError(
                f"A policy trained with {self._config.algorithm} cannot search. Use policy.act, or train "
                "with algorithm=alphazero."
            )
        if simulations is not None:
            require_simulations(simulations)
        if simulations != 0:
            require_numba()
        self._current_memory()
        with blame_environment(self._config.env):
            action = self._search_policy.search(
                env, observation, info, reward, simulations, self._is_stochastic
            )
        sent = self.action_connectors.action(action)
        self._note_search(env, observation, info, action, sent)
        return next(iter(unbatched(sent)))

    def close(self) -> None:
        """Close the second instance of the environment that `search` may have opened."""
        if self._search_policy:
            self._search_policy.close()

    def act(
        self,
        observation: Any,
        info: Any = None,
        *,
        reward: Any = None,
        action_mask: Any = None,
        agent: Any = None,
    ) -> Any:
        """Choose the action for one observation.

        With several agents, give either one `agent`'s values, or dicts by agent as PettingZoo returns them.
        Unless the agents take turns, one that is missing from such a dict counts as having ended its episode.

        Args:
            observation: The observation, as the environment returned it. It need not have the `critic_keys`.
            info: The info that came with it. This is needed if the policy takes its action mask from the
                info, or has a view of a reward signal in it.
            reward: The reward that came with it. This is needed if the policy has a view of rewards.
            action_mask: The legal actions, in place of the environment's own mask.
            agent: The name of the agent that acts.

        Returns:
            An action from the action space, or a dict of actions by agent if the observations were by agent.

        Raises:
            InputError: The observation does not fit the policy, or a value that it needs is missing.
        """
        memory, given = self._current_memory(), (observation, info, reward, action_mask)
        if agent is not None or not self._is_by_agent(observation):
            slots = np.array([self._own_slot(agent, "act")])
            return next(iter(unbatched(self._act(memory, slots, GivenSteps.of_one(*given)))))
        slots = np.array([self._slot(name) for name in observation], int)
        if len(slots) < len(self._slots) and not self._checkpoint.spaces.takes_turns:
            memory.clear(np.setdiff1d(np.arange(len(self._slots)), slots))
        steps = GivenSteps.of_agents(*given)
        if not observation:
            return {}
        return dict(zip(observation, unbatched(self._act(memory, slots, steps)), strict=True))

    def act_batch(
        self,
        observations: Any,
        infos: Any = None,
        *,
        rewards: Any = None,
        action_masks: Any = None,
        episode_starts: Any = None,
    ) -> Any:
        """Choose an action for each of many observations, such as those of a vector environment.

        Each row is an episode of its own. A policy with memory keeps that of each row from call to call,
        apart from the memory of `act`.

        Args:
            observations: A list of observations, or arrays `[row, ...]` that are nested like one of them.
            infos: The infos that came with them, as a list or as a vector environment's dict.
            rewards: The reward `[row]` that came with each. `act` says when these three are needed.
            action_masks: The legal actions `[row, action]`, in place of the environment's own masks.
            episode_starts: `[row]`, true where an observation is its episode's first. One value stands for
                all rows. This is needed if the policy remembers anything of an episode.

        Returns:
            Arrays `[row, ...]` that are nested like the action space, as a vector environment takes them.

        Raises:
            InputError: The observations do not fit the policy, or a value that it needs is missing.
        """
        memory = self._current_memory()
        steps = GivenSteps.of_batch(self._first_part, observations, infos, rewards, action_masks)
        count, remembers = len(steps.observations), self._parts.remembers(memory.window)
        if remembers and episode_starts is None:
            raise InputError(
                "The policy remembers each row's episode. Call policy.act_batch(observations, "
                "episode_starts=starts), where starts is true in the rows that begin an episode."
            )
        starts = np.array(
            rows(np.asarray(to_numpy(episode_starts), bool), count, "episode_starts"), bool
        ).reshape(count) | (not remembers)
        if self._batch_memory is None or len(self._batch_memory) != count:
            if not starts.all():
                raise InputError(
                    f"The policy has no {count} episodes under way. In the first call, and whenever the "
                    "number of rows changes, pass episode_starts=True."
                )
            self._batch_memory = memory.select(np.zeros(count, int))
        self._batch_memory.clear(np.flatnonzero(starts))
        return self._act(self._batch_memory, np.arange(count), steps, "act_batch")

    def value(
        self,
        observation: Any,
        info: Any = None,
        *,
        action: Any = None,
        reward: Any = None,
        agent: Any = None,
        signal: str = "env",
        so_far: Any = None,
        action_mask: Any = None,
        state: Any = None,
    ) -> Any:
        """Return the critic's estimate of the discounted return, in the environment's units.

        The observation counts as the next one of the current episode, so ask before you call `act` with it.
        Asking changes nothing. The rows of a batch are alternatives for that next observation.

        Args:
            observation: One observation with its `critic_keys`, a batch as for `act_batch`, or a dict by
                agent. The other arguments have the same form.
            info: As for `act`.
            action: For DQN, DDPG, TD3 and SAC, the action whose Q value you want. It defaults to the
                policy's noise-free action.
            reward: As for `act`.
            agent: As for `act`.
            signal: The reward signal whose value you want.
            so_far: For AlphaZero outside games, the episode's steps and its return until now.
            action_mask: As for `act`. Only DQN and an algorithm of your own need a mask for its values.
            state: For a central critic, `env.state()`, or if there is none, all agents' flat observations
                joined in the order of `possible_agents`.

        Returns:
            A float, an array `[row]` for a batch, or a dict by agent.

        Raises:
            InputError: The checkpoint has no critic, or something that the critic needs is missing.
        """
        query = self._query("value", observation, info, reward, action_mask, action, agent)
        with _refusing("give a value"):
            inputs = self._asked_inputs(query, "value", isinstance(self._acting, ValuingProtocol))
            inputs |= self._critic_input.read(query.steps.observations, state) | _so_far(so_far, query)
            if query.memory.has_critic_gap.any():
                raise StepError(
                    "its critic remembers the episode, and an earlier observation lacked the critic_keys or "
                    "the central state. Give policy.act whole observations, if it has no central critic"
                )
            return query.shaped(self._outputs.values(self._acting, inputs, query.actions, signal))

    def probabilities(
        self,
        observation: Any,
        info: Any = None,
        *,
        action: Any = None,
        reward: Any = None,
        action_mask: Any = None,
        agent: Any = None,
    ) -> Any:
        """Return the probabilities with which the policy samples actions in training, without a search.

        Like `value`, it takes one observation, a batch or a dict by agent, and changes nothing.

        Args:
            observation: As for `value`.
            info: As for `act`.
            action: An action whose probability you want, or whose density if it is continuous.
            reward: As for `act`.
            action_mask: As for `act`. An illegal action has the probability 0.
            agent: As for `act`.

        Returns:
            An array `[action]` for `Discrete` actions, a tuple with such an array for each of several
                discrete branches, or a float if `action` is given. A batch adds a first axis to each.

        Raises:
            InputError: The actions are continuous and none is given, or a connector of yours changes them.
        """
        query = self._query("probabilities", observation, info, reward, action_mask, action, agent)
        with _refusing("give probabilities"):
            inputs = self._asked_inputs(query, "probabilities")
            return query.shaped(self._outputs.probabilities(self._acting, inputs, query.actions))

    def inputs(
        self,
        observation: Any,
        info: Any = None,
        *,
        reward: Any = None,
        action_mask: Any = None,
        agent: Any = None,
        so_far: Any = None,
        state: Any = None,
    ) -> "dict[str, Tensor]":
        """Return what `module` takes for this observation: the result of the connectors and views.

        The arguments are those of `value`, and nothing changes either.

        Returns:
            Tensors `[row, ...]` by name. One observation gives one row.
        """
        import torch

        query = self._query("inputs", observation, info, reward, action_mask, None, agent)
        with _refusing("build its inputs"):
            inputs = self._asked_inputs(query, "inputs") | _so_far(so_far, query)
        if not query.memory.has_critic_gap.any():
            with contextlib.suppress(StepError):  # the module then gives no value
                inputs |= self._critic_input.read(query.steps.observations, state)
        return {name: torch.tensor(one) for name, one in inputs.items()}

    @functools.cached_property
    def module(self) -> "nn.Module":
        """A copy of the networks as a torch module, on the CPU. Call it with the result of `inputs`.

        Changing it does not change the policy until you pass its `state_dict()` to `load_state_dict`.
        """
        self._outputs.copy_weights_to(module := self._outputs.new_module())
        return module

    def load_state_dict(self, state: "Mapping[str, Tensor]") -> None:
        """Replace the weights that this policy acts and gives values with. No file changes.

        Args:
            state: The `state_dict()` of `module`, or of the module of a policy with the same networks.

        Raises:
            InputError: The names or shapes are not those of `module`.
        """
        weights = self._outputs.load_state_dict(state)
        self._acting.load(weights)
        self._checkpoint = replace(self._checkpoint, policy=weights)
        if "module" in vars(self):
            self._outputs.copy_weights_to(self.module)

    def _with_edits(self) -> EditedCheckpoint:
        """The policy as a checkpoint that shares its connectors."""
        self._current_memory()  # refuses edits that do not fit the network
        stored = {field.name: getattr(self._checkpoint, field.name) for field in fields(Checkpoint)}
        return EditedCheckpoint(
            **stored, connectors=self.connectors, action_connectors=self.action_connectors
        )

    def _as_checkpoint(self) -> Checkpoint:
        """The policy as a checkpoint, including any edits to its connectors."""
        config, trained = self._config, AgentSpec(self._config, self._checkpoint.spaces, 1)
        edited: dict[str, Any] = {
            name: listed
            for name in ("connectors", "action_connectors")
            if (listed := getattr(self, name).to_config()) != getattr(trained, name).to_config()
        }
        if "connectors" in edited:
            edited["normalize_observations"] = False  # the list has each normaliser that is still there
        return replace(
            self._checkpoint, config=config.model_copy(update=edited), statistics=self._parts.statistics()
        )

    def _act(self, memory: EpisodeMemory, slots: Array, steps: GivenSteps, call: str = "act") -> Any:
        """Returns the actions [row, ...], nested like their space."""
        with _refusing("act"):
            obs, inputs = self._read(memory, slots, steps, call)
        if self._has_recurrent_critic and CRITIC not in inputs:
            try:
                inputs |= self._critic_input.read(steps.observations)
            except StepError:
                memory.has_critic_gap[slots] = True
        chosen = self._choose(inputs, slots)
        memory.window.note(chosen | {MASK: inputs.get(MASK), "valid": True}, slots)
        memory.has_acted[slots] = True
        sent = memory.action_connectors.action(chosen["action"], slots)
        self._note_choice(slots, obs, inputs, chosen, sent)
        return sent

    def _choose(self, inputs: Arrays, slots: Array) -> Arrays:
        return self._acting.explore(inputs) if self._is_stochastic else self._acting.exploit(inputs)

    def _read(
        self, memory: EpisodeMemory, slots: Array, steps: GivenSteps, call: str, with_mask: bool = True
    ) -> tuple[Arrays, Arrays]:
        """Moves the memory on to this step. Returns the observations' columns, and the networks' inputs."""
        obs = self._observations.listed(steps.observations)
        mask = self._mask(steps.observations, steps.infos, steps.masks, call) if with_mask else {}
        self._note_outcomes(memory, slots, steps, call)
        return obs, memory.window.inputs(memory.connectors.record(obs, slots), slots) | mask

    def _query(
        self, call: str, observation: Any, info: Any, reward: Any, mask: Any, action: Any, agent: Any
    ) -> _Query:
        memory, given, agents = self._current_memory(), (observation, info, reward, mask), None
        actions: Sequence[Any]
        if agent is None and self._is_by_agent(observation) and observation:
            steps, actions = GivenSteps.of_agents(*given), by_agent(action, observation)
            agents, slots, is_many = list(observation), list(map(self._slot, observation)), False
        else:
            is_many = is_batch(observation, self._first_part)
            steps = GivenSteps.of_batch(self._first_part, *given) if is_many else GivenSteps.of_one(*given)
            slots = [self._own_slot(agent, call)] * len(steps.observations)
            actions = rows(action, len(slots), "actions") if is_many else [action]
        selected = memory.select(np.array(slots))
        return _Query(steps, selected, None if action is None else actions, agents, is_many)

    def _asked_inputs(self, query: _Query, call: str, with_mask: bool = True) -> Arrays:
        slots = np.arange(len(query.memory))
        return self._read(query.memory, slots, query.steps, call, with_mask)[1]

    @functools.cached_property
    def _critic_input(self) -> CriticInput:
        return CriticInput(self._checkpoint)

    def _note_choice(self, slots: Array, obs: Arrays, inputs: Arrays, chosen: Arrays, sent: Any) -> None:
        """Called after each `act`, for a subclass that records."""

    def _note_search(self, env: Any, observation: Any, info: Any, action: Array, sent: Any) -> None:
        """Called after each `search`, for a subclass that records."""

    def _mask(
        self, observations: Sequence[Any], infos: Sequence[Any], masks: Sequence[Any], call: str = "act"
    ) -> Arrays:
        reader = self._parts.reader
        if reader.masks is None:
            if any(mask is not None for mask in masks):
                raise StepError("it was trained without masks, so it takes no action_mask")
            return {}
        found, source = list(masks), reader.mask_source
        for index, (observation, info) in enumerate(zip(observations, infos, strict=True)):
            if not isinstance(info, Mapping | None):
                raise StepError("info should be a dict; pass a mask alone as action_mask=mask")
            if found[index] is None and (source == "observation" or (source == "info" and info is not None)):
                found[index] = find_mask(source, None, observation, info)
            elif found[index] is None:
                example = _example(call, "info" if source == "info" else "mask")
                raise StepError(f"it was trained with masks; call {example}")
        return {MASK: reader.masks.listed(found)}

    def _note_outcomes(self, memory: EpisodeMemory, slots: Array, steps: GivenSteps, call: str) -> None:
        """Add the reward to the previous step of each episode that is under way."""
        window, (running,) = memory.window, memory.has_acted[slots].nonzero()
        if not (window.has_past and len(running)):
            return
        infos, rewards = ([one[index] for index in running.tolist()] for one in (steps.infos, steps.rewards))
        outcome = {}
        if "reward" in window.noted:
            if any(reward is None for reward in rewards):
                raise StepError(f"it has a view of rewards; call {_example(call, 'reward')}")
            outcome["reward"] = scalars(rewards, "a reward")
        if window.noted.intersection(self._parts.signal_keys):
            if any(info is None for info in infos):
                raise StepError(f"it has a view of a reward signal; call {_example(call, 'info')}")
            outcome |= self._parts.reader.listed_signals(infos)
        window.note(outcome, slots[running])
        window.advance(slots[running])

    def _current_memory(self) -> EpisodeMemory:
        if self._memory.is_outdated:
            self._memory, self._batch_memory = EpisodeMemory(self._parts), None
        return self._memory

    def _own_slot(self, agent: Any, call: str) -> int:
        if agent is None and len(self._slots) > 1 and self._parts.remembers(self._memory.window):
            raise InputError(
                f"The policy remembers each agent's episode. Call policy.{call}(observation, agent=name), or "
                "give it a dict of observations by agent."
            )
        return 0 if agent is None else self._slot(agent)

    def _is_by_agent(self, observation: Any) -> bool:
        if not (self._slots and isinstance(observation, Mapping)):
            return False
        return not observation or any(str(key) in self._slots for key in observation)

    def _slot(self, agent: Any) -> int:
        if str(agent) not in self._slots:
            known = f"Its agents are: {', '.join(self._slots)}." if self._slots else "It has only one."
            raise InputError(
                f"The policy knows no agent {agent!r}.{suggest(str(agent), self._slots)} {known}"
            )
        return self._slots[str(agent)]


@contextlib.contextmanager
def _refusing(task: str) -> Iterator[None]:
    try:
        yield
    except StepError as error:
        raise InputError(f"The policy cannot {task}: {error}.") from None


def _example(call: str, missing: str) -> str:
    """A call that has the `missing` argument, for a message."""
    if call == "act_batch":
        given = {"info": "infos", "reward": "rewards=rewards", "mask": "action_masks=masks"}
        return f"policy.act_batch(observations, {given[missing]})"
    given = {"info": "info", "reward": "reward=reward", "mask": "action_mask=env.unwrapped.action_masks()"}
    return f"policy.{call}(observation, {given[missing]})"


def _so_far(given: Any, query: _Query) -> Arrays:
    if given is None:
        return {}
    with contextlib.suppress(TypeError, ValueError):
        pairs = np.array(given, np.float32)
        if pairs.shape[-1:] == (2,) and np.isfinite(pairs).all():
            return {"so_far": np.broadcast_to(pairs, (len(query.memory), 2))}
    raise StepError("so_far should be (steps, episode_return), or such a pair for each observation")


def load_checkpoint(run_dir: str | os.PathLike[str], which: str | int | os.PathLike[str]) -> Checkpoint:
    """Read any checkpoint that `RunDirectory.checkpoint` finds."""
    return RunDirectory(run_dir).checkpoint(which)
