"""Plays a match of a two-player game, in which the policy moves first in every other game."""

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
from distrl.core.episode_stats import MatchResult
from distrl.core.errors import InputError, blame_environment
from distrl.core.specs import Array
from distrl.envs.games.game import Game
from distrl.mcts.tree import MAX_TREE_BYTES, tree_bytes

_MAX_GAMES = 128  # at a time
_OPENING_MOVES = 2  # between two policies, which would otherwise play one game over and over
_OPENING_ATTEMPTS = 200


@dataclass(frozen=True)
class Match:
    outcomes: Array  # [game] for the policy, which moves first in the even games
    lengths: Array  # [game]
    capped: int  # games cut off as draws

    def tally(self, player: int | None = None) -> MatchResult:
        """Counts all games, or those in which the policy moved first (0) or second (1)."""
        outcomes = self.outcomes if player is None else self.outcomes[player::2]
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
    """Each pair of games starts from the same `opening` random moves, with the sides swapped."""
    rng, game = np.random.default_rng(seed), open_game(checkpoint)
    budgets = [simulations or 0, checkpoint.config.algorithm_settings.simulations]
    budgets.append(opponent if isinstance(opponent, int) else opponent.config.algorithm_settings.simulations)
    fit_in_memory = MAX_TREE_BYTES // 8 // tree_bytes(1, 2 * max(budgets) + 1, game.actions)
    at_once = min(max(fit_in_memory // 2 * 2, 2), _MAX_GAMES, games)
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
    """[3, game]: the outcomes for `players[0]`, the lengths, and whether a game was capped."""
    sides, outcomes = np.resize([1, -1], len(games)), np.zeros(len(games))  # the sides of `players[0]`
    for first in range(0, len(games), 2):
        seed = int(rng.spawn(1)[0].integers(2**31))  # for a game that draws its first position
        moves = _draw_opening(games[first], seed, opening, rng)
        for game in games[first : first + 2]:
            game.reset(seed=seed)
            for move in moves:
                game.step(move)
    limit = max_moves or np.inf
    while running := [index for index, game in enumerate(games) if game.side and game.moves < limit]:
        heartbeat.beat()
        to_move = [[i for i in running if games[i].side * sides[i] == sign] for sign in (1, -1)]
        for player, due in zip(players, to_move, strict=True):
            for index, move in zip(due, player([games[i] for i in due]) if due else (), strict=True):
                outcomes[index] += games[index].step(move)[1]
    return np.array([outcomes * sides, [game.moves for game in games], [bool(game.side) for game in games]])


def _draw_opening(game: Game, seed: int, length: int, rng: np.random.Generator) -> list[int]:
    """Random moves that do not end the game, since such a result would be neither player's."""
    opener = random_player(rng)
    for _ in range(_OPENING_ATTEMPTS):
        game.reset(seed=seed)
        moves: list[int] = []
        while game.side and len(moves) < length:
            moves.append(int(opener([game])[0]))
            game.step(moves[-1])
        if game.side:
            return moves
    raise InputError(f"The game is hardly ever still on after {length} random moves. Lower --opening.")
