"""The players of a two-player game: random moves, search with random rollouts, or a trained policy."""

import os
import re
from collections.abc import Callable, Sequence

import numpy as np

from distrl.agent.loading import load_parts
from distrl.agent.search.lookahead import Lookahead, require_bare_game
from distrl.agent.search.policy import network_inputs
from distrl.checkpoint.directory import checkpoint_at
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError
from distrl.core.interfaces import SearchingProtocol
from distrl.core.search import random_legal
from distrl.core.specs import MASK, Array
from distrl.envs.games.game import Game
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.mcts.restoring.snapshots import Snapshots
from distrl.mcts.settings import MAX_SIMULATIONS, SearchSettings
from distrl.mcts.tree import Leaves

Player = Callable[[Sequence[Game]], Array]  # a move for each of the games
Opponent = Checkpoint | int  # a trained policy, the simulations of a rollout search, or 0 for random play

_ROLLOUT_SIMULATIONS = 1000
_ROLLOUT_PUCT_WEIGHT = 2.5  # uniform priors need a higher weight to explore enough


def open_game(checkpoint: Checkpoint) -> Game:
    """A new instance of the game that the checkpoint was trained on."""
    config = checkpoint.config
    game = require_bare_game(EnvSource.of(config).single())
    if not checkpoint.spaces.fit(spaces := describe_env(game, config.observation_keys)):
        raise InputError(
            f"The game '{config.env}' has changed since training: it had {checkpoint.spaces}, now {spaces}. "
            "Install the version that the policy was trained on."
        )
    return game


def find_opponent(name: str, game: Game) -> Opponent:
    """`name` is `random`, `rollout`, `rollout:SIMULATIONS`, or what `checkpoint_at` takes."""
    if name == "random":
        return 0
    if found := re.fullmatch(r"rollout(?::([0-9]{1,9}))?", name):
        if not 0 < (simulations := int(found[1] or _ROLLOUT_SIMULATIONS)) <= MAX_SIMULATIONS:
            raise InputError(f"The opponent '{name}' should have from 1 to {MAX_SIMULATIONS:,} simulations.")
        return simulations
    if not any(os.path.exists(os.path.expanduser(one)) for one in (name, name.rpartition(":")[0])):
        raise InputError(
            f"The opponent is '{name}', but should be random, rollout, rollout:SIMULATIONS, a run's "
            "directory, RUN_DIR:CHECKPOINT or a checkpoint's file."
        )
    other = checkpoint_at(name)
    title = open_game(other).title if other.spaces.is_game else other.config.env
    if title != game.title:
        raise InputError(
            f"The opponent in {name} plays {title}, not {game.title}. Choose a run of the same game."
        )
    return other


def random_player(rng: np.random.Generator) -> Player:
    return lambda games: random_legal(_legal(games), rng)


def rollout_player(game: Game, max_games: int, simulations: int, rng: np.random.Generator) -> Player:
    """A search without a network. Its priors are uniform, and a leaf's value is one random rollout."""
    from distrl.mcts.search import Search  # imports numba, which is slow

    settings = SearchSettings(
        search="puct", simulations=simulations, reuse_subtree=False, puct_weight=_ROLLOUT_PUCT_WEIGHT
    )
    search, simulator = Search(settings, max_games, game.actions, 1.0, is_bounded=True), game.simulator()
    simulator.reserve(search.node_count)

    def roll_out(node_ids: Array, legal: Array, reward: Array, side: Array) -> Leaves:
        logits = np.asarray(1e-3 * rng.random(legal.shape), np.float32)  # breaks ties
        return Leaves(logits, legal, simulator.play_out(node_ids, rng) * side, reward, side)

    def evaluate(sources: Array, actions: Array, targets: Array) -> Callable[[], Leaves]:
        _, legal, reward, side = simulator.step(sources, actions, targets)
        assert legal is not None
        return lambda: roll_out(targets, legal, reward, side)

    def play(games: Sequence[Game]) -> Array:
        with simulator.begin(games, node_ids := search.roots(len(games))) as side:
            roots = roll_out(node_ids, _legal(games), np.zeros(len(games)), side)
            return search.run(roots, evaluate, lambda: False, None).best

    return play


def trained_player(
    checkpoint: Checkpoint,
    game: Game,
    max_games: int,
    simulations: int | None,
    explores: bool,
    rng: np.random.Generator,
) -> Player:
    """`simulations` defaults to the number in training. With 0, the network plays without search."""
    agent, acting = load_parts(checkpoint, 1, rng)
    assert isinstance(acting, SearchingProtocol)
    lookahead = Lookahead(agent, Snapshots(lambda: game), game, rng)
    planner = None if simulations == 0 else acting.planner(lookahead, max_games, simulations)

    def play(games: Sequence[Game]) -> Array:
        observations = [one.observe() for one in games]
        inputs = network_inputs(agent, observations, [one[MASK] for one in observations])
        if planner is None:
            return (acting.explore if explores else acting.exploit)(inputs)["action"]
        so_far = np.array([[one.moves, 0.0] for one in games])
        return planner.plan(games, inputs, so_far, explores).columns["action"]

    return play


def _legal(games: Sequence[Game]) -> Array:
    return np.array([game.observe()[MASK] for game in games], bool)
