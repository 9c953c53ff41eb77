"""Plays a match, in which the policy takes each team in turn and the opponent plays the others."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from distrl.agent.opponents import RANDOM_PLAY, Opponent, find_opponent, players_for, simulations_of
from distrl.agent.players import actions_of, team_result
from distrl.agent.scripted import Player
from distrl.checkpoint.file import Checkpoint
from distrl.config.policies import role_of, trained_teams
from distrl.core import heartbeat
from distrl.core.episode_stats import MatchResult
from distrl.core.errors import InputError, blame_environment
from distrl.envs.groups import AgentGroup, Turn, open_group
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.mcts.tree import MAX_TREE_BYTES, tree_bytes

SIDES = ("first", "second")

_MAX_BOARDS, _MAX_ENVS = 128, 16  # at a time
_OPENING_MOVES = 2  # between two policies, which would otherwise play one game over and over
_OPENING_ATTEMPTS = 200
_COMPARED_STARTS = 8


@dataclass(frozen=True)
class PlayedGame:
    outcome: float  # the mean return of the policy's team
    margin: float  # by which that exceeds the others'
    returns: Mapping[str, float]  # of the team's agents
    length: int
    is_capped: bool


@dataclass(frozen=True)
class Match:
    games: Sequence[PlayedGame]
    sides: Sequence[str]  # the policy takes one after another

    def tally(self, side: int | None = None) -> MatchResult:
        """Counts all games, or those in which the policy had one side."""
        games = self.games if side is None else self.games[side :: len(self.sides)]
        return MatchResult(*(sum(int(np.sign(one.margin)) == sign for one in games) for sign in (1, 0, -1)))


def open_trained_env(checkpoint: Checkpoint) -> Any:
    """A new instance of the game that the checkpoint was trained on."""
    config = checkpoint.config
    env = EnvSource.of(config).single()
    if not checkpoint.spaces.fit(spaces := describe_env(env, config.observation_keys)):
        env.close()
        raise InputError(
            f"The game '{config.env}' has changed since training: it had {checkpoint.spaces}, now {spaces}. "
            "Install the version that the policy was trained on."
        )
    return env


def play_match(
    checkpoint: Checkpoint,
    opponent: Opponent | str,
    games: int,
    seed: int,
    *,
    simulations: int | None = None,
    stochastic: bool = False,
    opening: int | None = None,
    max_moves: int | None = None,
) -> Match:
    """The policy plays every side of the same start: the same seed, and the same `opening` random moves."""
    rng, spaces = np.random.default_rng(seed), checkpoint.spaces
    teams = trained_teams(checkpoint.config, spaces.with_players() if spaces.is_game else spaces)
    with blame_environment(checkpoint.config.env), ExitStack() as resources:
        env = resources.enter_context(closing(open_trained_env(checkpoint)))
        against = find_opponent(opponent, env, spaces) if isinstance(opponent, str) else opponent
        if not (budget := max(map(simulations_of, (checkpoint, against)))) and simulations:
            raise InputError(
                f"A policy trained with {checkpoint.config.algorithm} cannot search. Leave out --simulations."
            )
        fit_in_memory = (
            MAX_TREE_BYTES // 8 // tree_bytes(1, 2 * max(budget, simulations or 0) + 1, spaces.layout.size)
        )
        most = min(fit_in_memory, _MAX_BOARDS if spaces.is_game else _MAX_ENVS)
        at_once = min(max(most // len(teams), 1) * len(teams), games)
        copies = (resources.enter_context(closing(open_trained_env(checkpoint))) for _ in range(at_once - 1))
        groups = [open_group(one) for one in (env, *copies)]
        own, other, opener = (
            players_for(side, checkpoint, env, at_once, rng, simulations, stochastic)
            for side in (checkpoint, against, RANDOM_PLAY)
        )
        if opening is None:
            may_repeat = isinstance(against, Checkpoint) and (spaces.is_game or not stochastic)
            opening = _OPENING_MOVES * (may_repeat and (spaces.is_game or _suits_openings(groups[0], opener)))
        seats = [other | {agent: own[agent] for agent in team} for team in teams]
        played: list[PlayedGame] = []
        while len(played) < games:
            some = groups[: games - len(played)]
            for first in range(0, len(some), len(teams)):
                _start(some[first : first + len(teams)], opener, opening, rng)
            played += _play(some, seats, teams, opening, max_moves or np.inf)
    has_two_players = len(teams) == 2 and (spaces.is_game or (spaces.takes_turns and len(spaces.agents) == 2))
    names = [role_of(team[0]) if len(team) > 1 else team[0] for team in teams]
    return Match(
        played,
        SIDES if has_two_players else names if len({*names}) == len(teams) else [one[0] for one in teams],
    )


def _suits_openings(group: AgentGroup, opener: Mapping[str, Player]) -> bool:
    """Whether every game seems to start alike, and none is over within an opening."""
    starts = []
    for seed in range(_COMPARED_STARTS):
        group.reset(seed)
        starts.append(copy.deepcopy(group.observations))
        _random_moves(group, opener, _OPENING_MOVES)
        if not (group.observations and data_equivalence(starts[0], starts[-1])):
            return False
    return True


def _random_moves(group: AgentGroup, opener: Mapping[str, Player], length: int) -> list[dict[Any, Any]]:
    moves: list[dict[Any, Any]] = []
    while group.observations and len(moves) < length:
        moves.append({turn.agent: opener[str(turn.agent)]([turn])[0] for turn in group.turns()})
        group.step(moves[-1])
    return moves


def _start(
    groups: Sequence[AgentGroup], opener: Mapping[str, Player], length: int, rng: np.random.Generator
) -> None:
    """Gives all one random opening. It must not end the game, as that result would be neither player's."""
    first, seed = groups[0], int(rng.spawn(1)[0].integers(2**31))
    for _ in range(_OPENING_ATTEMPTS):
        first.reset(seed)
        moves = _random_moves(first, opener, length)
        if first.observations:
            break
    else:
        raise InputError(f"The game is hardly ever still on after {length} random moves. Lower --opening.")
    for group in groups[1:]:
        group.reset(seed)
        for move in moves:
            group.step(move)


def _play(
    groups: Sequence[AgentGroup],
    seats: Sequence[Mapping[str, Player]],
    teams: Sequence[Sequence[str]],
    moves: int,
    max_moves: float,
) -> list[PlayedGame]:
    """Game i has `seats[i % teams]`, and is `moves` old."""
    lengths, known = [moves] * len(groups), set()
    while running := [
        number for number, one in enumerate(groups) if one.observations and lengths[number] < max_moves
    ]:
        heartbeat.beat()
        due: dict[Player, list[Turn]] = defaultdict(list)
        for turn in (turn for number in running for turn in groups[number].turns(number)):
            if (turn.number, turn.agent) not in known:  # a player's memory starts after the opening
                known.add((turn.number, turn.agent))
                turn = turn._replace(reward=None)
            due[seats[turn.number % len(seats)][str(turn.agent)]].append(turn)
        actions = actions_of(due, len(groups))
        for number in running:
            groups[number].step(actions[number])
            lengths[number] += 1
    played = []
    for number, group in enumerate(groups):
        team = teams[number % len(teams)]
        returns = {str(agent): one for agent, one in group.returns.items() if str(agent) in team}
        played.append(
            PlayedGame(*team_result(team, group.returns), returns, lengths[number], bool(group.observations))
        )
    return played
