"""`distrl play`: a person against a trained policy, in the terminal."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distrl.cli.commands.evaluation import CheckpointName, Env, Simulations
from distrl.cli.process import default_to_one_thread
from distrl.core.errors import InputError, blame_environment
from distrl.core.printing import significant

if TYPE_CHECKING:
    from distrl.checkpoint.file import Checkpoint
    from distrl.cli.player_view import PlayerView
    from distrl.envs.groups import Turn

_QUIT_WORDS = ("q", "quit", "exit")


def play(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    second: Annotated[bool, typer.Option("--second", help="Let the policy move first.")] = False,
    stochastic: Annotated[
        bool,
        typer.Option("--stochastic", help="Let it sample its moves, as it does if a game hides anything."),
    ] = False,
    simulations: Simulations = None,
    env: Env = None,
    checkpoint: CheckpointName = "latest",
) -> None:
    """Play a game against a run's policy."""
    default_to_one_thread()
    from distrl.agent.policy import load_checkpoint
    from distrl.evaluation.environments import given_environment
    from distrl.evaluation.match import open_trained_env

    with given_environment(load_checkpoint(run_dir, checkpoint), env, None, None, pickles=False) as stored:
        if not stored.spaces.has_several_players:
            raise InputError(
                f"'{stored.config.env}' is not a game of two players or more. Use `distrl eval`."
            )
        with blame_environment(stored.config.env), closing(open_trained_env(stored)) as opened:
            _play_game(stored, opened, int(second), simulations, stochastic)


def _play_game(
    checkpoint: "Checkpoint", env: Any, side: int, simulations: int | None, stochastic: bool
) -> None:
    """The person plays the team with the number `side`."""
    import numpy as np

    from distrl.agent.opponents import players_for
    from distrl.agent.players import team_result
    from distrl.cli.player_view import PlayerView
    from distrl.config.policies import teams
    from distrl.envs.groups import open_group

    config, spaces = checkpoint.config, checkpoint.spaces
    spaces = spaces.with_players() if spaces.is_game else spaces
    team, view, group = teams(config, spaces)[side], PlayerView(checkpoint, env), open_group(env)
    view.require_playable(team)
    samples = stochastic or view.hides_information
    players = players_for(checkpoint, checkpoint, env, 1, np.random.default_rng(), simulations, samples)
    group.reset()
    role = f"move {('first', 'second')[side]}" if spaces.is_game else f"play {', '.join(team)}"
    print(f"You {role} in {config.env}. q leaves.")
    last = ""
    while group.observations:
        actions = {}
        for turn in group.turns():
            if str(turn.agent) not in team:
                actions[turn.agent] = move = players[str(turn.agent)]([turn])[0]
                if spaces.is_game:  # elsewhere a move may be a secret, and the observation shows what is not
                    print(f"distrl plays {view.move_name(move)}.")
            elif (move := _ask_for_move(view, turn)) is not None:
                actions[turn.agent] = move
            else:
                print("You left the game.")
                return
        for agent, (observation, _, terminated, truncated, _) in group.step(actions).items():
            if str(agent) in team and (terminated or truncated):
                last = view.text(agent, observation)
    own, margin = team_result(team, group.returns)
    result = "You win" if margin > 0 else "You lose" if margin else "A draw"
    if not spaces.is_game:
        result = (
            f"{result if config.self_play else 'The episode is over'}, with a return of {significant(own)}"
        )
    print(f"\n{last}\n\n{result}.")


def _ask_for_move(view: "PlayerView", turn: "Turn") -> int | None:
    """Accepts a move's name, or its number in the list unless the names are numbers. None means quit."""
    legal = view.legal_moves(turn)
    names = [view.move_name(move) for move in legal]
    answers, listed = dict(zip(names, legal, strict=True)), " ".join(names)
    if len(answers) < len(names) or not all(name.isdigit() for name in names):
        answers |= {str(number): move for number, move in enumerate(legal, 1)}
        listed = "  ".join(f"[{number}] {name}" for number, name in enumerate(names, 1))
    print(f"\n{view.text(turn.agent, turn.observation)}\n")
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
