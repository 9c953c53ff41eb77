"""Players that act for agents of many environments at once, and are not being trained."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from distrl.agent.given_steps import GivenSteps
from distrl.agent.policy import Policy
from distrl.agent.scripted import Player, scripted_player
from distrl.checkpoint.file import Checkpoint
from distrl.config.policies import policy_specs
from distrl.envs.groups import Turn
from distrl.envs.results import unbatched


class NetworkPlayer(Policy):
    """A trained policy, with a memory for each of its agents in each of `envs` environments."""

    def __init__(self, checkpoint: Checkpoint, envs: int, stochastic: bool, rng: np.random.Generator) -> None:
        super().__init__(checkpoint, stochastic, int(rng.integers(2**63)))
        self._all = self._memory.select(np.zeros(envs * len(self._slots), int))
        self._remembers = self._parts.remembers(self._all.window)

    def __call__(self, turns: Sequence[Turn]) -> list[Any]:
        numbers, _, agents, observations, infos, rewards = zip(*turns, strict=True)
        slots = np.array(numbers) * len(self._slots) + list(map(self._slot, agents))
        if self._remembers:
            self._all.clear(slots[[reward is None for reward in rewards]])
        steps = GivenSteps(observations, infos, rewards, [None] * len(turns))
        return list(unbatched(self._act(self._all, slots, steps)))


def players_of(
    checkpoint: Checkpoint, envs: int, stochastic: bool, rng: np.random.Generator
) -> dict[str, Player]:
    """The player of each agent."""
    players: dict[str, Player] = {}
    for policy in policy_specs(checkpoint.config, checkpoint.spaces):
        if policy.settings.script:
            player = scripted_player(policy, rng)
        else:
            player = NetworkPlayer(checkpoint.part(policy), envs, stochastic, rng)
        players |= dict.fromkeys(policy.spaces.agents, player)
    return players


def actions_of(due: Mapping[Player, Sequence[Turn]], envs: int) -> list[dict[Any, Any]]:
    """Asks each player once, and returns each environment's actions by agent."""
    actions: list[dict[Any, Any]] = [{} for _ in range(envs)]
    for player, turns in due.items():
        for turn, action in zip(turns, player(turns), strict=True):
            actions[turn.number][turn.agent] = action
    return actions


def team_result(team: Sequence[str], returns: Mapping[Any, float]) -> tuple[float, float]:
    """The mean return of the team's agents, and by how much it exceeds that of the others."""
    own, others = (
        [one for agent, one in returns.items() if (str(agent) in team) == side] for side in (True, False)
    )
    return (mean := fmean(own or [0.0])), mean - fmean(others or [0.0])
