"""`distrl play`: a person against a trained policy, in the terminal."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from distrl.cli.commands.evaluation import CheckpointName, Env, Simulations
from distrl.cli.process import default_to_one_thread
from distrl.core.errors import InputError

if TYPE_CHECKING:
    from distrl.checkpoint.file import Checkpoint
    from distrl.envs.games.game import Game

_QUIT_WORDS = ("q", "quit", "exit")


def play(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    second: Annotated[bool, typer.Option("--second", help="Let the policy move first.")] = False,
    simulations: Simulations = None,
    env: Env = None,
    checkpoint: CheckpointName = "latest",
) -> None:
    """Play a game against a run's policy."""
    default_to_one_thread()
    from distrl.agent.policy import load_checkpoint
    from distrl.evaluation.environments import given_environment

    with given_environment(load_checkpoint(run_dir, checkpoint), env, None, None, pickles=False) as stored:
        _play_game(stored, -1 if second else 1, simulations)


def _play_game(checkpoint: "Checkpoint", side: int, simulations: int | None) -> None:
    """The person plays `side`: 1 moves first, and -1 second."""
    import numpy as np

    from distrl.agent.search.players import open_game, trained_player

    if not checkpoint.spaces.is_game:
        raise InputError(f"'{checkpoint.config.env}' is not a game of two players. Use `distrl eval`.")
    game, outcome = open_game(checkpoint), 0.0
    policy = trained_player(checkpoint, game, 1, simulations, False, np.random.default_rng())
    game.reset()
    print(f"You move {'first' if side > 0 else 'second'} in {checkpoint.config.env}. q leaves.")
    while game.side:
        if game.side != side:
            move = int(policy([game])[0])
            print(f"distrl plays {game.move_name(move)}.")
        elif (asked := _ask_for_move(game)) is not None:
            move = asked
        else:
            print("You left the game.")
            return
        outcome += game.step(move)[1] * side
    print(f"\n{game.render()}\n\n{'You win' if outcome > 0 else 'You lose' if outcome else 'A draw'}.")


def _ask_for_move(game: "Game") -> int | None:
    """Accepts a move's name, or its number in the list unless the names are numbers. None means quit."""
    from distrl.core.specs import MASK

    legal = game.observe()[MASK].nonzero()[0].tolist()
    names = [game.move_name(move) for move in legal]
    answers, listed = dict(zip(names, legal, strict=True)), " ".join(names)
    if len(answers) < len(names) or not all(name.isdigit() for name in names):
        answers |= {str(number): move for number, move in enumerate(legal, 1)}
        listed = "  ".join(f"[{number}] {name}" for number, name in enumerate(names, 1))
    print(f"\n{game.render()}\n")
    while True:
        print(f"Your move ({listed}): ", end="", flush=True)
        line = sys.stdin.buffer.readline().decode(errors="replace")
        if not (line and sys.stdin.isatty()):
            print()
        if (answer := line.strip()) in answers:
            return answers[answer]
        if not line or answer.lower() in _QUIT_WORDS:
            return None
        print("That is not one of the legal moves.")
