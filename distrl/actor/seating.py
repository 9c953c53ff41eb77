"""Decides who plays each agent in an episode, and counts the episodes' returns and results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrl.agent.players import NetworkPlayer, team_result
from distrl.agent.scripted import Player, scripted_player
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.policies import PolicySpec, trained_teams
from distrl.config.schema import Config
from distrl.core.parameters import Parameters
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays


class Seats(NamedTuple):
    players: Mapping[str, Player]  # by agent
    opponent: int | None = None  # the past version, if one takes part
    team: Sequence[str] = ()  # the agents that play against it


class Seating:
    """In self-play, one team is the learner's, and a past version may play the trained agents of the rest."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        policies: Sequence[PolicySpec],
        trained: Mapping[str, Player],
        rng: np.random.Generator,
    ) -> None:
        """`trained` has the player of each policy that is trained."""
        self._config, self._spaces, self._policies, self._rng = config, spaces, policies, rng
        self._current: dict[str, Player] = {}
        for policy in policies:
            if not policy.settings.frozen:  # whose weights come with the first parameters
                player = scripted_player(policy, rng) if policy.settings.script else trained[policy.name]
                self._current |= dict.fromkeys(policy.spaces.agents, player)
        self._teams = trained_teams(config, spaces)
        self._numbers = {agent: number for number, one in enumerate(policies) for agent in one.spaces.agents}
        self._pool: dict[int, dict[str, Player]] = {}  # the players of each past version, by agent
        self._returns = np.zeros((len(policies), 2))
        self._results: dict[int, list[float]] = {}  # the points and games against each past version
        self._largest_margin = 0.0

    def load(self, parameters: Parameters) -> None:
        if frozen := [one for one in self._policies if one.spaces.agents[0] not in self._current]:
            self._current |= self._players(parameters, frozen)
        trained = [one for one in self._policies if one.settings.is_trained]
        self._pool = {
            past.version: self._pool.get(past.version) or self._players(past, trained)
            for past, _ in parameters.opponents
        }
        self._thresholds = np.cumsum([share for _, share in parameters.opponents])

    def draw(self) -> Seats:
        if not self._pool or self._rng.random() < self._config.opponents.current_share:
            return Seats(self._current)
        drawn = self._thresholds.searchsorted(self._rng.random() * self._thresholds[-1])
        version, team = list(self._pool)[drawn], self._teams[self._rng.integers(len(self._teams))]
        others = {agent: player for agent, player in self._pool[version].items() if agent not in team}
        return Seats(self._current | others, version, team)

    def note_return(self, seats: Seats, agent: str, episode_return: float) -> None:
        """Counts an agent's episode for its policy, unless a past version has played it."""
        if seats.players[agent] is self._current[agent]:
            self._returns[self._numbers[agent]] += episode_return, 1

    def note_result(self, seats: Seats, returns: Mapping[Any, float]) -> None:
        """Counts an environment's episode, by how far the team's mean return exceeds that of the others.

        The largest margin so far is a whole point or none, and a draw half of one. Counting only wins would
        favour a poker player that never folds.
        """
        if seats.opponent is not None:
            margin = team_result(seats.team, returns)[1]
            self._largest_margin = max(self._largest_margin, abs(margin))
            result = self._results.setdefault(seats.opponent, [0.0, 0.0])
            result[0] += (1 + margin / (self._largest_margin or 1)) / 2
            result[1] += 1

    def take_tallies(self) -> Arrays:
        """A fragment's `tallies`, of the episodes that have ended since the last call."""
        tallies = {}
        if len(self._policies) > 1:
            tallies["returns"], self._returns = self._returns[None], np.zeros_like(self._returns)
        if self._config.self_play:
            tallies["matches"] = matches = np.zeros((1, self._config.opponents.size, 3))
            for row, version in zip(matches[0], self._pool, strict=False):
                row[:] = version, *self._results.get(version, (0, 0))
            self._results = {}
        return tallies

    def _players(self, parameters: Parameters, policies: Sequence[PolicySpec]) -> dict[str, Player]:
        weights, envs, players = parameters.weights.named(), self._config.envs_per_actor, dict[str, Player]()
        whole = Checkpoint(self._config, self._spaces, Progress(), weights, parameters.statistics, {})
        for policy in policies:
            samples = not ALGORITHMS[policy.config.algorithm].is_learner_bound  # the others only add noise
            players |= dict.fromkeys(
                policy.spaces.agents, NetworkPlayer(whole.part(policy), envs, samples, self._rng)
            )
        return players
