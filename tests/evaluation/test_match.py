"""One short training at Tic-tac-toe, and all that can be done with its result."""

import json
import subprocess
import sys

import gymnasium
import pytest
import tictactoe
from builders import model_and_collector
from commands import rows

import distrl
from distrl.agent.policy import load_checkpoint
from distrl.checkpoint.directory import RunDirectory
from distrl.evaluation.episodes import evaluate_game

SIMULATIONS = 400


def worst_outcome(board, path, is_ours, choose):
    if not tictactoe.moves(board):
        return tictactoe.minimax(board) * (1 if is_ours else -1)
    moves = [choose(path)] if is_ours else tictactoe.moves(board)
    return min(worst_outcome(tictactoe.after(board, one), (*path, one), not is_ours, choose) for one in moves)


@pytest.mark.slow
def test_the_tictactoe_preset_learns_never_to_lose_and_can_be_evaluated_and_played(commands):
    """A fifth of its steps, made up for by a longer search. `benchmarks.games` evaluates a whole run."""
    distrl.train("alphazero-tictactoe", steps=40_000, eval_every=30_000, deterministic=True, run_dir="run")
    policy, env = distrl.load_policy("run"), gymnasium.make("distrl/TicTacToe-v0")

    def choose(path):
        env.reset()
        for move in path:
            env.step(move)
        return policy.search(env, simulations=SIMULATIONS)

    assert [worst_outcome(tictactoe.EMPTY, (), is_first, choose) for is_first in (True, False)] == [0, 0]
    last = rows("run")[-1]
    assert last["eval_games/wins"] + last["eval_games/draws"] + last["eval_games/losses"] == 20
    assert last["eval_score_low"] < last["eval_score"] < last["eval_score_high"]

    alone = evaluate_game(load_checkpoint("run", "latest"), "random", 1000, 0, simulations=0)
    assert alone.mean_return > 0.8  # chance gets 0

    options = "--opponent", "random", "--simulations", SIMULATIONS, "--episodes", 301, "--json"
    match = json.loads(commands.run("eval", "run", *options).out)
    assert [sum(match[side].values()) for side in ("first", "second")] == [151, 150]
    assert match["losses"] == 0
    assert match["mean_return"] == pytest.approx(match["wins"] / 301)
    assert match["interval"][0] > 0.8
    # Against itself, from the same openings, each win is a loss from the other side.
    mirrored = commands.run("eval", "run", "--opponent", "run", "--simulations", 0, "--episodes", 60).out
    assert "Score 0.500" in mirrored
    assert "60 drawn" not in mirrored
    with pytest.raises(distrl.InputError, match="self-play"):
        distrl.load_policy("run", checkpoint="best")

    typed = "nonsense\n" + "".join(f"{cell}\n" for cell in (2, 4, 6, 8, 1, 3, 7, 9))
    command = [sys.executable, "-m", "distrl", "play", "run", "--second", f"--simulations={SIMULATIONS}"]
    shown = subprocess.run(command, input=typed, capture_output=True, text=True, check=True).stdout
    assert "not one of the legal moves" in shown
    assert shown.endswith("You lose.\n")


def test_the_rollout_opponent_beats_a_network_that_knows_nothing_from_both_sides():
    model, _ = model_and_collector("env=distrl/ConnectFour-v0", "envs_per_actor=1", mode="eager")
    played = evaluate_game(model.policy_snapshot(), "rollout:200", 30, 0, simulations=0, stochastic=True)
    assert min(played.match.tally(side).losses for side in (0, 1)) >= 14


def test_an_opponent_is_known_by_its_games_rules_and_not_by_their_spelling(tmp_path):
    def stored(*keys):
        return model_and_collector(*keys, "envs_per_actor=1", "alphazero.simulations=2", mode="eager")[
            0
        ].snapshot()

    path = RunDirectory(tmp_path).save_named(
        "past", stored("env=openspiel:go(board_size=3)", "env_args.komi=1")
    )
    same = stored("env=openspiel:go(komi=1.0,board_size=3)")
    assert evaluate_game(same, f"{tmp_path}:past", 2, 0).episodes == 2
    with pytest.raises(distrl.InputError, match="a run of the same game"):
        evaluate_game(stored("env=openspiel:go(board_size=3)"), str(path), 2, 0)


def test_no_opening_ends_a_game():
    policy = model_and_collector("env=distrl/TicTacToe-v0", "envs_per_actor=1", mode="eager")[
        0
    ].policy_snapshot()
    games = evaluate_game(policy, "random", 40, 0, simulations=0, opening=7).match.games
    assert min(one.length for one in games) > 7
    with pytest.raises(distrl.InputError, match="Lower --opening"):
        evaluate_game(policy, "random", 2, 0, opening=9)
