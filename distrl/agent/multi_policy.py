"""The policies of a run that has several, for use outside training."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from distrl.agent.given_steps import by_agent
from distrl.agent.policy import Policy
from distrl.agent.scripted import Player, scripted_player
from distrl.checkpoint.file import Checkpoint
from distrl.config.policies import policy_specs
from distrl.core.errors import InputError, suggest
from distrl.envs.groups import Turn


class MultiPolicy(Mapping[str, Policy]):
    """Acts for all agents of a run with several policies, each by its own.

    Get one from `distrl.load_policy`. It is also a mapping from each policy's name to its `Policy`, which
    gives values, probabilities and the torch module. A scripted policy has none.

    Example:
        ```python
        policies = distrl.load_policy("runs/adversary")
        actions = policies.act(observations, infos)
        policies["adversary"].probabilities(observations["adversary_0"])
        ```
    """

    def __init__(self, checkpoint: Checkpoint, stochastic: bool, seed: int | None) -> None:
        self._checkpoint, self._is_stochastic = replace(checkpoint, learning={}), stochastic
        self._specs, self._rng = (
            policy_specs(checkpoint.config, checkpoint.spaces),
            np.random.default_rng(seed),
        )
        self._names = {agent: one.name for one in self._specs for agent in one.spaces.agents}
        self._policies = {
            one.name: self._load(checkpoint.part(one), int(self._rng.integers(2**63)))
            for one in self._specs
            if not one.settings.script
        }
        self._scripts: dict[str, Player] = {}  # each is imported when it first acts

    def __getitem__(self, name: str) -> Policy:
        return self._policies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._policies)

    def __len__(self) -> int:
        return len(self._policies)

    def __getattr__(self, name: str) -> NoReturn:
        hint = f" The run has several policies, so ask one of them: policy[NAME].{name}." * hasattr(
            Policy, name
        )
        raise AttributeError(f"A MultiPolicy has no attribute {name!r}.{hint}")

    def reset(self, agent: Any = None) -> None:
        """Clear the policies' memory of the episode. Call this at the start of each episode.

        Args:
            agent: The name of the one agent that starts again. By default, all of them do.
        """
        for name, policy in self._policies.items():
            if agent is None or name == self._name_of(agent):
                policy.reset(agent)

    def act(
        self,
        observation: Any,
        info: Any = None,
        *,
        reward: Any = None,
        action_mask: Any = None,
        agent: Any = None,
        env: Any = None,
    ) -> Any:
        """Choose actions, as `Policy.act` does. Give either one `agent`'s values, or dicts by agent.

        Args:
            observation: As for `Policy.act`.
            info: As for `Policy.act`.
            reward: As for `Policy.act`.
            action_mask: As for `Policy.act`. A script does not get it.
            agent: The name of the agent that acts.
            env: The environment, for a script that takes it.

        Returns:
            The action of `agent`, or a dict of actions by agent.

        Raises:
            InputError: An agent is unknown, or an observation does not fit its policy.
        """
        if agent is not None:
            if (name := self._name_of(agent)) in self._policies:
                return self[name].act(observation, info, reward=reward, action_mask=action_mask, agent=agent)
            return self._script(name)([Turn(0, env, agent, observation, info, reward)])[0]
        if not isinstance(observation, Mapping):
            raise InputError(
                f"The run has the policies {', '.join(one.name for one in self._specs)}. Call "
                "policy.act(observation, agent=name), or give it a dict of observations by agent."
            )
        names, actions = {one: self._name_of(one) for one in observation}, dict[Any, Any]()
        for name, policy in self._policies.items():
            own = {one: observation[one] for one in observation if names[one] == name}
            actions |= policy.act(own, info, reward=reward, action_mask=action_mask)
        for one, its_info in zip(observation, by_agent(info, observation), strict=True):
            if one not in actions:
                actions[one] = self.act(observation[one], its_info, agent=one, env=env)
        return {one: actions[one] for one in observation}

    def close(self) -> None:
        """Close each policy."""
        for policy in self._policies.values():
            policy.close()

    def _load(self, checkpoint: Checkpoint, seed: int) -> Policy:
        return Policy(checkpoint, self._is_stochastic, seed)

    def _as_checkpoint(self) -> Checkpoint:
        """All policies as one checkpoint, including any edits to their weights and connectors."""
        parts = {name: policy._as_checkpoint() for name, policy in self._policies.items()}
        config, entries = self._checkpoint.config, dict(self._checkpoint.config.policies)
        for name, part in parts.items():
            keys = part.config.model_dump(
                include={"connectors", "action_connectors", "normalize_observations"}
            )
            entries[name] = entries[name].model_copy(update=keys)
        edited = config.model_copy(update={"policies": entries})
        return replace(self._checkpoint, config=edited).with_parts(self._specs, parts)

    def _script(self, name: str) -> Player:
        if name not in self._scripts:
            self._scripts[name] = scripted_player(
                next(one for one in self._specs if one.name == name), self._rng
            )
        return self._scripts[name]

    def _name_of(self, agent: Any) -> str:
        if str(agent) not in self._names:
            raise InputError(
                f"The run has no agent {agent!r}.{suggest(str(agent), self._names)} Its agents are: "
                f"{', '.join(self._names)}."
            )
        return self._names[str(agent)]


def loaded(
    checkpoint: Checkpoint, name: str | None, stochastic: bool, seed: int | None
) -> Policy | MultiPolicy:
    """The policy of that `name`, or else all that the run has."""
    if name is None and len(checkpoint.config.policies) > 1:
        return MultiPolicy(checkpoint, stochastic, seed)
    return Policy(checkpoint.of_policy(name), stochastic, seed)
