"""The players of a two-player game that search: with random rollouts, or with a trained policy."""

from collections.abc import Callable, Sequence

import numpy as np

from distrl.agent.loading import load_parts
from distrl.agent.search.lookahead import Lookahead
from distrl.agent.search.policy import network_inputs
from distrl.checkpoint.file import Checkpoint
from distrl.core.interfaces import SearchingProtocol
from distrl.core.specs import MASK, Array
from distrl.envs.games.game import Game
from distrl.mcts.restoring.snapshots import Snapshots
from distrl.mcts.settings import SearchSettings
from distrl.mcts.tree import Leaves

BoardPlayer = Callable[[Sequence[Game]], Array]  # a move for each of the games

_ROLLOUT_PUCT_WEIGHT = 2.5  # uniform priors need a higher weight to explore enough


def rollout_player(game: Game, max_games: int, simulations: int, rng: np.random.Generator) -> BoardPlayer:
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
) -> BoardPlayer:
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
