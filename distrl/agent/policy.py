"""A trained policy, for use outside training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distrl.agent.search.policy import SearchPolicy, require_simulations
from distrl.agent.spec import AgentSpec, load_acting
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.connectors.window import Window
from distrl.core.errors import InputError, blame_environment, suggest
from distrl.core.imports import require_numba
from distrl.core.interfaces import SearchingProtocol
from distrl.core.specs import ALL, MASK, Array, Arrays, Index
from distrl.envs.masks import find_mask
from distrl.envs.observations import ObservationReader
from distrl.envs.results import StepError, scalars, unbatched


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
        rng = np.random.default_rng(seed)
        parts, acting = load_acting(checkpoint, spaces.slots_per_env, rng, self._reads_critic_keys)
        self._parts, self._acting = parts, acting
        read = spaces if self._reads_critic_keys else spaces.without(checkpoint.config.critic_keys)
        self._observations = ObservationReader(read.named_parts(parts.reader.mask_source == "observation"))
        self.connectors, self.action_connectors = parts.connectors, parts.action_connectors
        self._config, self._is_stochastic = checkpoint.config, stochastic
        self._checkpoint = replace(checkpoint, learning={})
        self._search_policy: SearchPolicy | None = None
        if isinstance(acting, SearchingProtocol):
            self._search_policy = SearchPolicy(checkpoint, parts, acting, rng, env_may_differ)
        self._choose = acting.explore if stochastic else acting.exploit
        self._slots = {name: slot for slot, name in enumerate(spaces.agents)}
        self._has_acted = np.zeros(parts.slots, bool)
        self._open_window()

    def reset(self, agent: Any = None) -> None:
        """Clear the policy's memory of the episode. Call this at the start of each episode.

        Args:
            agent: With several agents, the name of the one that starts again. By default, all of them do.
        """
        self._forget(ALL if agent is None else np.array([self._slot(agent)]))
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
        if self._stored is not self.connectors.stored:
            self._open_window()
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
        An agent that is missing from such a dict counts as having ended its episode.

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
        if self._stored is not self.connectors.stored:
            self._open_window()
        given = observation, info, reward, action_mask
        if agent is not None or not self._is_by_agent(observation):
            if agent is None and len(self._slots) > 1 and self._parts.remembers(self._window):
                raise InputError(
                    "The policy remembers each agent's episode. Call policy.act(observation, agent=name), or "
                    "give it a dict of observations by agent."
                )
            slots = np.array([0 if agent is None else self._slot(agent)])
            return self._act(slots, *([one] for one in given))[0]
        slots = np.array([self._slot(name) for name in observation], int)
        if len(slots) < len(self._slots):
            self._forget(np.setdiff1d(np.arange(len(self._slots)), slots))
        if not all(isinstance(one, Mapping | None) for one in given):
            raise InputError("With observations by agent, give info, reward and action_mask by agent too.")
        columns = ([(one or {}).get(name) for name in observation] for one in given)
        return dict(zip(observation, self._act(slots, *columns), strict=True)) if observation else {}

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

    def _act(self, slots: Array, *given: Sequence[Any]) -> list[Any]:
        observations, infos, rewards, masks = given
        try:
            obs = self._observations.listed(observations)
            mask = self._mask(observations, infos, masks)
            self._note_outcomes(slots, infos, rewards)
        except StepError as error:
            raise InputError(f"The policy cannot act: {error}.") from None
        inputs = self._window.inputs(self.connectors.record(obs, slots), slots) | mask
        chosen = self._choose(inputs)
        self._window.note(chosen | mask | {"valid": True}, slots)
        self._has_acted[slots] = True
        sent = self.action_connectors.action(chosen["action"], slots)
        self._note_choice(slots, obs, inputs, chosen, sent)
        return list(unbatched(sent))

    def _note_choice(self, slots: Array, obs: Arrays, inputs: Arrays, chosen: Arrays, sent: Any) -> None:
        """Called after each `act`, for a subclass that records."""

    def _note_search(self, env: Any, observation: Any, info: Any, action: Array, sent: Any) -> None:
        """Called after each `search`, for a subclass that records."""

    def _mask(self, observations: Sequence[Any], infos: Sequence[Any], masks: Sequence[Any]) -> Arrays:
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
                call = "info" if source == "info" else "action_mask=env.unwrapped.action_masks()"
                raise StepError(f"it was trained with masks; call policy.act(observation, {call})")
        return {MASK: reader.masks.listed(found)}

    def _note_outcomes(self, slots: Array, infos: Sequence[Any], rewards: Sequence[Any]) -> None:
        """Add the reward to the previous step of each episode that is under way."""
        (running,) = self._has_acted[slots].nonzero()
        if not (self._window.has_past and len(running)):
            return
        infos, rewards = ([column[index] for index in running.tolist()] for column in (infos, rewards))
        outcome = {}
        if "reward" in self._window.noted:
            if any(reward is None for reward in rewards):
                raise StepError("it has a view of rewards; call policy.act(observation, reward=reward)")
            outcome["reward"] = scalars(rewards, "a reward")
        if self._window.noted.intersection(self._parts.signal_keys):
            if any(info is None for info in infos):
                raise StepError("it has a view of a reward signal; call policy.act(observation, info)")
            outcome |= self._parts.reader.listed_signals(infos)
        self._window.note(outcome, slots[running])
        self._window.advance(slots[running])

    def _open_window(self) -> None:
        views = self._parts.current_views()
        trained, now = (one.inputs.acting for one in (self._parts.views, views))
        old_shapes, shapes = ({name: one.shape for name, one in side.items()} for side in (trained, now))
        if shapes != old_shapes:
            trained_on, found = (
                ", ".join(f"{name} {one}" for name, one in side.items()) for side in (trained, now)
            )
            raise InputError(f"The edited connectors give {found}, but the network takes {trained_on}.")
        self._window = Window(views, self.connectors, self._parts.slots)
        self._stored = self.connectors.stored
        self._forget(ALL)

    def _forget(self, slots: Index) -> None:
        self._has_acted[slots] = False
        for part in (self._window, self.connectors, self.action_connectors):
            part.clear(slots)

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


def load_checkpoint(run_dir: str | os.PathLike[str], which: str) -> Checkpoint:
    """Read a run's `latest` or `best` checkpoint."""
    directory = RunDirectory(run_dir)
    if which == "latest":
        return directory.latest()
    if which != "best":
        raise InputError(f"checkpoint is '{which}', but should be latest or best.")
    if best := directory.best():
        return best
    if directory.latest().spaces.is_game:
        raise InputError(
            f"{directory.path} holds self-play, where no return marks a best checkpoint. Use latest."
        )
    raise InputError(f"{directory.path} has no best checkpoint, which needs a finished episode. Use latest.")
