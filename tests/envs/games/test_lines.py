import numpy as np
import pyspiel
import pytest

from distrl.envs.games.lines import ConnectFour, TicTacToe


def stones(state, rows):
    """[player, cell] in reading order, from OpenSpiel's picture."""
    cells = np.array(list("".join(str(state).split()[:rows])))
    return np.array([cells == "x", cells == "o"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "rows"), [(TicTacToe, "tic_tac_toe", 3), (ConnectFour, "connect_four", 6)]
)
def test_a_built_in_game_agrees_with_openspiels_over_random_playouts(kind, name, rows):
    game, theirs, rng, outcomes = kind(), pyspiel.load_game(name), np.random.default_rng(0), set()
    for _ in range(2500):
        (obs, _), state, reward, ended = game.reset(), theirs.new_initial_state(), 0, False
        while not state.is_terminal():
            player, legal = state.current_player(), state.legal_actions()
            assert (reward, ended, game.side) == (0, False, 1 - 2 * player)
            assert obs["action_mask"].nonzero()[0].tolist() == legal
            assert (obs["board"] == stones(state, rows)[[player, 1 - player]].ravel()).all()
            state.apply_action(action := legal[int(rng.random() * len(legal))])
            obs, reward, ended, _, _ = game.step(action)
        assert (reward, ended) == (state.returns()[0], True)
        outcomes.add(reward)
    assert outcomes == {-1, 0, 1}


@pytest.mark.parametrize(("kind", "count"), [(TicTacToe, 8), (ConnectFour, 2)])
def test_a_game_played_through_a_symmetry_is_the_same_game_reordered(kind, count):
    game, turned, rng = kind(), kind(), np.random.default_rng(0)
    assert len(set(game.symmetries)) == count
    for symmetry in game.symmetries * 20:
        (obs, _), _ = game.reset(), turned.reset()
        while game.side:
            action = rng.choice(obs["action_mask"].nonzero()[0])
            (obs, *rest), (other, *others) = game.step(action), turned.step(symmetry.action.index(action))
            assert rest == others
            np.testing.assert_array_equal(other["board"], obs["board"][list(symmetry.observation)])


def test_random_playouts_of_tictactoe_end_as_the_exact_odds_say():
    game = TicTacToe()
    simulator, places = game.simulator(), np.zeros(40_000, int)
    simulator.put([game], places[:1])
    outcomes = simulator.play_out(places, np.random.default_rng(0)).astype(int)
    np.testing.assert_allclose(
        np.bincount(outcomes + 1) / 40_000, [121 / 420, 8 / 63, 737 / 1260], atol=0.008
    )


def test_an_illegal_move_is_refused():
    game = ConnectFour()
    for _ in range(6):
        game.step(3)
    for action in (3, 7, -1):
        with pytest.raises(ValueError, match="not legal"):
            game.step(action)
