"""`python -m benchmarks.games RUN_DIR`: a trained player against an opponent from outside distrl.

Tic-tac-toe meets every line of play. Connect Four meets OpenSpiel's rollout search.
"""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium
import pyspiel
from ruamel.yaml import YAML

import distrl

_GAMES, _OWN_SIMULATIONS, _THEIR_SIMULATIONS, _LEAST_WINS = 100, 100, 1000, 80
_NAMES = {1: "won", 0: "drawn", -1: "lost"}


def every_line(env: gymnasium.Env, state: pyspiel.State, seat: int, choose: Callable) -> Iterator[float]:
    """The outcomes, by OpenSpiel's rules, of all that an opponent can do."""
    if state.is_terminal():
        yield state.returns()[seat]
        return
    for action in [choose(env)] if state.current_player() == seat else state.legal_actions():
        (after := copy.deepcopy(env)).step(action)
        yield from every_line(after, state.child(action), seat, choose)


def tictactoe(policy) -> bool:
    env, start, losses = gymnasium.make("distrl/TicTacToe-v0"), pyspiel.load_game("tic_tac_toe"), 0
    env.reset()
    for name, simulations in (("With search", None), ("The network alone", 0)):
        for seat in (0, 1):
            choose = lambda env, count=simulations: policy.search(env, simulations=count)  # noqa: E731
            outcomes = Counter(every_line(env, start.new_initial_state(), seat, choose))
            print(f"{name}, in seat {seat + 1}: {described(outcomes)}")
            losses += outcomes[-1]
    return not losses


def connect_four(policy) -> bool:
    """The opponent has the settings of OpenSpiel's own example, with its solver on."""
    env, game, outcomes = (
        gymnasium.make("distrl/ConnectFour-v0"),
        pyspiel.load_game("connect_four"),
        Counter(),
    )
    for seed in range(_GAMES):
        evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
        opponent = pyspiel.MCTSBot(game, evaluator, 2.0, _THEIR_SIMULATIONS, 1000, True, seed, False)
        state, seat, _ = game.new_initial_state(), seed % 2, env.reset()
        while not state.is_terminal():
            is_ours = state.current_player() == seat
            action = policy.search(env, simulations=_OWN_SIMULATIONS) if is_ours else opponent.step(state)
            state.apply_action(action)
            env.step(action)
        outcomes[state.returns()[seat]] += 1
    print(f"Against OpenSpiel's search with {_THEIR_SIMULATIONS} simulations: {described(outcomes)}")
    return outcomes[1] >= _LEAST_WINS


def described(outcomes: Counter) -> str:
    return ", ".join(f"{outcomes[outcome]} {name}" for outcome, name in _NAMES.items())


def main(run_dir: str) -> None:
    policy, env = distrl.load_policy(run_dir), YAML(typ="safe").load(Path(run_dir, "config.yaml"))["env"]
    checks = {"distrl/TicTacToe-v0": tictactoe, "distrl/ConnectFour-v0": connect_four}
    if env not in checks:
        sys.exit(f"{run_dir} is a run of {env}; there are checks for {' and '.join(checks)}.")
    if not checks[env](policy):
        sys.exit("The player misses its mark.")


if __name__ == "__main__":
    main(sys.argv[1])
