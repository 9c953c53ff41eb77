"""A policy against an opponent, from both seats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distrl.agent.search.players import (
    Opponent,
    Player,
    open_game,
    random_player,
    rollout_player,
    trained_player,
)
from distrl.checkpoint.file import Checkpoint
from distrl.core import heartbeat
from distrl.core.errors import InputError, blame_environment
from distrl.core.returns import MatchResult
from distrl.core.specs import Array
from distrl.envs.games.game import Game
from distrl.mcts.tree import MAX_FOREST_BYTES, forest_bytes

_MOST_GAMES = 128  # at a time
_OPENING_MOVES = 2  # between two policies, which would otherwise play one game over and over
_OPENING_DRAWS = 200


@dataclass(frozen=True)
class Match:
    outcomes: Array  # [game] the policy's. It moves first in the even games
    lengths: Array  # [game]
    capped: int  # games cut off as draws

    def tally(self, seat: int | None = None) -> MatchResult:
        outcomes = self.outcomes if seat is None else self.outcomes[seat::2]
        return MatchResult(*(int(np.count_nonzero(np.sign(outcomes) == sign)) for sign in (1, 0, -1)))


def play_match(
    checkpoint: Checkpoint,
    opponent: Opponent,
    games: int,
    seed: int,
    *,
    simulations: int | None = None,
    stochastic: bool = False,
    opening: int | None = None,
    max_moves: int | None = None,
) -> Match:
    """Each pair of games starts from the same `opening` random moves, with the seats swapped."""
    rng, game = np.random.default_rng(seed), open_game(checkpoint)
    searches = [simulations or 0, checkpoint.config.algorithm_settings.simulations]
    searches.append(opponent if isinstance(opponent, int) else opponent.config.algorithm_settings.simulations)
    fitting = MAX_FOREST_BYTES // 8 // forest_bytes(1, 2 * max(searches) + 1, game.actions)
    at_once = min(max(fitting // 2 * 2, 2), _MOST_GAMES, games)
    with blame_environment(checkpoint.config.env):
        boards = [game, *(open_game(checkpoint) for _ in range(at_once - 1))]
        own = trained_player(checkpoint, game, at_once, simulations, stochastic, rng)
        if isinstance(opponent, Checkpoint):
            other = trained_player(opponent, game, at_once, simulations, stochastic, rng)
        else:
            other = rollout_player(game, at_once, opponent, rng) if opponent else random_player(rng)
        if opening is None:
            opening = _OPENING_MOVES * isinstance(opponent, Checkpoint)
        rounds = [
            _play(boards[: games - first], (own, other), opening, max_moves, rng)
            for first in range(0, games, at_once)
        ]
    outcomes, lengths, capped = np.hstack(rounds)
    return Match(outcomes, lengths, int(capped.sum()))


def _play(
    games: Sequence[Game],
    players: tuple[Player, Player],
    opening: int,
    max_moves: int | None,
    rng: np.random.Generator,
) -> Array:
    """[3, game]: the first of the players' outcomes, the lengths, and whether a game was capped."""
    seats, outcomes = np.resize([1, -1], len(games)), np.zeros(len(games))
    for first in range(0, len(games), 2):
        seed = int(rng.spawn(1)[0].integers(2**31))  # for a game that draws its first position
        moves = _draw_opening(games[first], seed, opening, rng)
        for game in games[first : first + 2]:
            game.reset(seed=seed)
            for move in moves:
                game.step(move)
    while on := [
        index for index, game in enumerate(games) if game.side and game.moves < (max_moves or np.inf)
    ]:
        heartbeat.beat()
        turns = [[index for index in on if games[index].side * seats[index] == sign] for sign in (1, -1)]
        for player, turn in zip(players, turns, strict=True):
            for index, move in zip(turn, player([games[at] for at in turn]) if turn else (), strict=True):
                outcomes[index] += games[index].step(move)[1]
    return np.array([outcomes * seats, [game.moves for game in games], [bool(game.side) for game in games]])


def _draw_opening(game: Game, seed: int, length: int, rng: np.random.Generator) -> list[int]:
    """One that ends the game would be a result in which neither player had a part."""
    opener = random_player(rng)
    for _ in range(_OPENING_DRAWS):
        game.reset(seed=seed)
        moves: list[int] = []
        while game.side and len(moves) < length:
            moves.append(int(opener([game])[0]))
            game.step(moves[-1])
        if game.side:
            return moves
    raise InputError(f"The game is hardly ever still on after {length} random moves. Lower --opening.")
