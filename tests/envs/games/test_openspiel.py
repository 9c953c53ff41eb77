import numpy as np
import pytest
from builders import model_and_collector

from distrl import InputError
from distrl.envs.source import EnvSource
from distrl.evaluation.match import play_match


def opened(name, **arguments):
    return EnvSource(f"openspiel:{name}", arguments).single().unwrapped


@pytest.mark.parametrize(
    ("name", "has_extra_turns"), [("mancala", True), ("hex(board_size=4)", False), ("antichess", False)]
)
def test_the_game_and_its_simulator_follow_openspiels_state(name, has_extra_turns):
    game, rng, repeats, here = opened(name), np.random.default_rng(0), 0, np.zeros(1, int)
    simulator, first = game.simulator(), game.state.current_player()
    simulator.reserve(1)
    for _ in range(5):
        game.reset()
        simulator.put([game], here)
        while before := game.side:
            assert before == (1 if game.state.current_player() == first else -1)
            action = rng.choice(game.state.legal_actions(), 1)
            (obs, reward, ended, *_), reached = game.step(action[0]), simulator.step(here, action, here)
            assert (reached.reward[0], reached.side[0]) == (reward, game.side)
            if not ended:
                assert reached.mask[0].nonzero()[0].tolist() == game.state.legal_actions()
                expected = [*game.state.observation_tensor(), game.side]
                np.testing.assert_array_equal([reached.obs["obs/board"][0], obs["board"]], [expected] * 2)
            repeats += before == game.side
        assert reward == game.state.returns()[first]
    assert bool(repeats) == has_extra_turns


def test_a_long_game_is_drawn_at_its_cap_also_in_a_playout():
    game, here = opened("chess", max_moves=3), np.zeros(1, int)
    simulator = game.simulator()
    simulator.reserve(1)
    simulator.put([game], here)
    assert simulator.play_out(np.zeros(20, int), np.random.default_rng(0)).tolist() == [0] * 20
    assert [game.step(game.state.legal_actions()[0])[1:3] for _ in range(3)] == [
        (0, False),
        (0, False),
        (0, True),
    ]


def test_parameters_come_from_the_name_and_from_the_arguments():
    assert opened("hex(num_rows=3)", num_cols=5).actions == 15


@pytest.mark.parametrize(
    ("name", "arguments", "actions"),
    [
        ("hex( num_rows = 3, num_cols = 2.0 )", {}, 6),
        ("hex", {"board_size": np.int64(3)}, 9),
        ("nim(pile_sizes=3)", {}, 4),
        ("misere(game=tic_tac_toe)", {}, 9),
    ],
)
def test_parameters_need_not_be_spelled_in_openspiels_own_types(name, arguments, actions):
    assert opened(name, **arguments).actions == actions


def test_a_board_with_more_columns_than_letters_can_be_shown():
    game = opened("y(board_size=40)")
    assert "a b c" in game.render()
    assert len({game.move_name(action) for action in range(40)}) == 40


@pytest.mark.slow
def test_chess960_draws_its_first_position_by_the_seed_and_can_be_trained_and_matched():
    name = "chess(chess960=true)"
    game = opened(name, max_moves=1)
    boards = [game.reset(seed=seed)[0]["board"].tobytes() for seed in (0, 1, 0)]
    assert boards[0] == boards[2] != boards[1] and game.side == 1
    keys = "env_args.max_moves=6", "alphazero.simulations=2", "envs_per_actor=2", "network.hidden=[4]"
    model, rollout = model_and_collector(f"env=openspiel:{name}", *keys, mode="eager")
    assert set(rollout.collect()["episode_length"]) == {6}
    match = play_match(model.policy_snapshot(), 0, 8, 0, simulations=0, opening=4)
    assert [game.length for game in match.games] == [6] * 8


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("conect_four", {}, "Did you mean 'connect_four'"),
        ("mfg_crowd_modelling", {}, "is a mean-field game"),
        ("hex", {"size": 3}, "env_args.size is not a parameter.*board_size"),
        ("hex", {"board_size": "big"}, "cannot be loaded"),
        ("hex", {"board_size": [3]}, "cannot be loaded"),
        ("hex", {"max_moves": 0}, "env_args.max_moves"),
        ("hex(size=3)", {}, "has no parameter 'size'. It takes: board_size"),
        ("hex(swap=1)", {}, "swap is 1, but should be true or false"),
        ("hex(board_size=5", {}, "Missing closing bracket"),
        ("misere(game=nope)", {}, "Unknown game 'nope'. Check"),
        ("breakthrough", {"rows": 1}, '{"rows": 1} cannot be loaded: OpenSpiel requires rows_ > 1. Check'),
        ("checkers(rows=3)", {}, "over before its first move"),
        ("hex(board_size=1)", {}, "nobody can move"),
        ("hex(board_size=100000)", {}, "too large"),
        ("hive(board_size=-1)", {}, "no size"),
        ("connect_four(rows=0)", {}, "cannot be loaded"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_with_the_reason(name, arguments, message, capfd):
    with pytest.raises(InputError, match=message):
        opened(name, **arguments)
    assert not capfd.readouterr().err
