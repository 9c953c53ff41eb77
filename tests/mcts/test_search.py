import numpy as np
import pytest
import tictactoe
from naive_search import NaiveSearch, RandomGame

from distrl.mcts.search import Search, halving_table
from distrl.mcts.settings import SearchSettings
from distrl.mcts.tree import Leaves


class Searcher:
    """A `Search` over states that are Python objects: `look(state)` gives a leaf, `step` the next state."""

    def __init__(self, look, step, states, actions, gamma=1.0, is_bounded=False, parts=1, **settings):
        self.search = Search(SearchSettings(**settings), len(states), actions, gamma, is_bounded, parts)
        self.look, self.step, self.roots, self.states = look, step, states, {}

    def run(self, rng=None, is_random=False):
        self.states.update(zip(self.search.roots(len(self.roots)).tolist(), self.roots, strict=True))
        return self.search.run(self.leaves(self.roots), self.evaluate, lambda: is_random, rng)

    def move(self, actions):
        self.roots = [self.step(*pair) for pair in zip(self.roots, actions.tolist(), strict=True)]
        self.search.reroot(self.search.children(actions))

    def evaluate(self, sources, actions, targets):
        for source, action, target in zip(sources.tolist(), actions.tolist(), targets.tolist(), strict=True):
            self.states[target] = self.step(self.states[source], action)
        return lambda: self.leaves([self.states[target] for target in targets.tolist()])

    def leaves(self, states):
        columns = zip(*map(self.look, states), strict=True)
        return Leaves(*map(np.array, columns, (np.float32, bool, float, float, float)))


def of_games(games, **options):
    states = [(game, ()) for game in games]
    look, step = (lambda state: state[0].look(state[1])), (lambda state, a: (state[0], (*state[1], a)))
    return Searcher(look, step, states, games[0].actions, **options)


def dense(by_action, actions):
    return [by_action.get(action, 0) for action in range(actions)]


# Players, actions, gamma and whether values are bounded. With 50 actions the trees must be widened.
KINDS = [(2, 4, 1.0, True), (1, 3, 0.9, False), (2, 50, 0.97, False)]


@pytest.mark.parametrize(("players", "actions", "gamma", "is_bounded"), KINDS)
def test_puct_visits_what_a_naive_search_does_also_on_a_kept_subtree(players, actions, gamma, is_bounded):
    games = [RandomGame(seed, actions, players) for seed in range(12)]
    searcher = of_games(games, gamma=gamma, is_bounded=is_bounded, search="puct", simulations=60)
    references = [NaiveSearch(game, gamma, is_bounded, 1.25) for game in games]
    compared = 0
    for _ in range(2):
        found = searcher.run()
        for index, reference in enumerate(references):
            if reference.root.side:
                visits = np.array(dense(reference.puct(60), actions))
                np.testing.assert_array_equal((found.policy[index] * visits.sum()).round(), visits)
                assert found.value[index] == pytest.approx(reference.root.q(found.best[index]))
                reference.root, compared = reference.root.children[found.best[index]], compared + 1
        searcher.move(found.best)
        searcher.roots = [
            root if reference.root.side else (root[0], ())
            for root, reference in zip(searcher.roots, references, strict=True)
        ]
    assert compared > 18


@pytest.mark.parametrize(("players", "actions", "gamma", "is_bounded"), KINDS)
@pytest.mark.parametrize("simulations", [3, 32])
def test_gumbel_search_chooses_and_improves_as_a_naive_one_does(
    players, actions, gamma, is_bounded, simulations
):
    games = [RandomGame(seed, actions, players) for seed in range(12)]
    found = of_games(games, gamma=gamma, is_bounded=is_bounded, simulations=simulations).run()
    for index, game in enumerate(games):
        best, improved = NaiveSearch(game, gamma, is_bounded, 0.1).gumbel(simulations, 16)
        assert found.best[index] == best
        np.testing.assert_allclose(found.policy[index], dense(improved, actions), atol=1e-5)


@pytest.mark.parametrize("search", ["puct", "gumbel"])
def test_trees_searched_in_halves_that_alternate_end_as_they_do_together(search):
    games, events = [RandomGame(seed, 50, 2) for seed in range(7)], []
    whole, halved = (of_games(games, search=search, simulations=20, parts=parts) for parts in (1, 2))

    def noted(*moves, evaluate=halved.evaluate):
        events.append("start")
        wait = evaluate(*moves)
        return lambda: events.append("wait") or wait()

    halved.evaluate = noted
    np.testing.assert_equal(*(tuple(one.run(np.random.default_rng(0))) for one in (whole, halved)))
    assert events[:6] == ["start", "start", "wait", "start", "wait", "start"]


def test_halving_shares_out_200_simulations_as_in_the_gumbel_paper():
    # 16 actions get 3 visits each, the better 8 another 6, then 4 get 12, and the last 2 all that is left.
    rounds = np.bincount(halving_table(16, 200)[16])
    assert rounds.tolist() == [16] * 3 + [8] * 6 + [4] * 12 + [2] * 28


@pytest.mark.slow
@pytest.mark.parametrize("search", ["puct", "gumbel"])
def test_with_exact_leaf_values_it_finds_a_minimax_move_in_every_tictactoe_position(search):
    """A mean also counts the bad moves that were tried, so 100 simulations are too few for some positions."""
    leaves = {}

    def look(board):
        if board not in leaves:
            mover, legal = 1 if board.count(".") % 2 else -1, np.isin(range(9), tictactoe.moves(board))
            reward = -mover * tictactoe.is_won(board)
            leaves[board] = np.zeros(9), legal, tictactoe.minimax(board), reward, mover * legal.any()
        return leaves[board]

    boards = list(tictactoe.positions())
    assert len(boards) == 4520
    searcher = Searcher(look, tictactoe.after, boards, 9, is_bounded=True, search=search, simulations=200)
    values = [
        -tictactoe.minimax(tictactoe.after(*move)) for move in zip(boards, searcher.run().best, strict=True)
    ]
    assert values == list(map(tictactoe.minimax, boards))


@pytest.mark.parametrize("search", ["puct", "gumbel"])
def test_the_scale_of_values_changes_nothing(search):
    small, large = (
        of_games([RandomGame(seed, 4, 1, scale) for seed in range(8)], search=search).run()
        for scale in (2.0**-40, 2.0**40)
    )
    np.testing.assert_array_equal(small.policy, large.policy)


def bandit(reward_of, trees, logits=(0, 0), **settings):
    def look(reward):
        return logits, [True] * len(logits), 0, reward or 0, reward is None

    return Searcher(look, lambda _, action: reward_of(action), [None] * trees, len(logits), **settings)


def test_with_nothing_to_gain_gumbel_noise_draws_from_the_prior():
    prior = np.array([0.6, 0.3, 0.1])
    found = bandit(lambda _: 0, 4000, np.log(prior), simulations=2).run(np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(found.best) / 4000, prior, atol=0.025)


def test_with_nothing_to_gain_puct_visits_the_prior_mixed_with_dirichlet_noise():
    searcher = bandit(
        lambda _: 0, 2000, np.log([0.9, 0.1]), search="puct", simulations=200, dirichlet_alpha=0.5
    )
    shares = searcher.run(np.random.default_rng(0)).policy[:, 0]
    # A quarter of the share is Beta(1/2, 1/2), whose variance is 1/8.
    assert (shares.mean(), shares.std()) == pytest.approx((0.75 * 0.9 + 0.25 / 2, 0.25 * 8**-0.5), abs=0.007)


@pytest.mark.parametrize("search", ["puct", "gumbel"])
def test_a_random_step_is_valued_by_its_mean_and_not_by_one_lucky_draw(search):
    rng = np.random.default_rng(0)
    searcher = bandit(
        lambda action: float(rng.random() < 0.25) if action else 0.6, 300, search=search, simulations=200
    )
    assert searcher.run().best.mean() > 0.15
    assert searcher.run(is_random=True).best.mean() < 0.02


@pytest.mark.parametrize("search", ["puct", "gumbel"])
def test_an_endless_forced_line_stays_within_the_trees_capacity(search):
    def look(depth):
        return [0], [True], 0, 1, 1

    searcher = Searcher(
        look, lambda depth, _: depth + 1, [0, 1000], 1, gamma=0.5, search=search, simulations=8
    )
    for _ in range(50):
        found = searcher.run()
        searcher.move(found.best)
    assert len(searcher.states) == 2 * (2 * 8 + 1)
    assert ((found.value > 1.9) & (found.value < 1 / (1 - 0.5))).all()
