"""Loads an OpenSpiel game from a user's name and parameters. Run as a script, it also tries the game out.

With wrong parameters OpenSpiel writes to stderr, fails only in mid-game, or crashes. So the first to meet
them is a process of its own, which imports nothing of distrl and starts at once.
"""

import importlib
import json
import random
import re
import sys
import time
from typing import Any

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a game's name"}
_TRIAL_BYTES = 2 << 30
_TRIAL_MOVES = 100
_TRIAL_SECONDS = 0.1  # of moves after the first


class UnsupportedGame(Exception):
    """Its message continues a sentence that starts with the environment's name."""


def load_game(pyspiel: Any, kind: Any, text: str, parameters: dict[str, Any]) -> Any:
    """`kind` is the registered type of the game that `text` names."""
    defaults = kind.parameter_specification
    values = pyspiel.game_parameters_from_string(re.sub(r"\s*([(),=])\s*", r"\1", text)) | parameters
    del values["name"]
    for key, value in values.items():
        if key not in defaults:
            raise UnsupportedGame(f"has no parameter {key!r}. It takes: {', '.join(defaults) or 'none'}")
        wanted = type(defaults[key])
        if wanted is dict and type(value) is str:
            value = pyspiel.game_parameters_from_string(value)
        elif type(value) in (int, float) and (wanted in (float, str) or (wanted is int and value % 1 == 0)):
            value = wanted(value)  # OpenSpiel itself takes no komi=7
        if type(value) is not wanted:
            raise UnsupportedGame(f"cannot be loaded: {key} is {value!r:.60}, but should be {_KINDS[wanted]}")
        values[key] = value
    game = pyspiel.load_game(kind.short_name, values)
    kind = game.get_type()
    if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
        raise UnsupportedGame("is a mean-field game, which has no players to train. Choose another game")
    if not (kind.provides_observation_tensor or kind.provides_information_state_tensor):
        raise UnsupportedGame("has no observation tensor for a network to read. Choose another game")
    is_simultaneous = kind.dynamics == pyspiel.GameType.Dynamics.SIMULTANEOUS
    return pyspiel.convert_to_turn_based(game) if is_simultaneous else game


def first_state(game: Any, rng: Any) -> Any:
    """Starts a game. Even a deterministic one may draw its first position, as Chess960 does."""
    return after_chance(game.new_initial_state(), rng)


def after_chance(state: Any, rng: Any) -> Any:
    """Makes the chance moves that are due, in place."""
    while state.is_chance_node():
        outcomes = state.chance_outcomes()
        left = rng.random()
        state.apply_action(
            next((one for one, share in outcomes if (left := left - share) < 0), outcomes[-1][0])
        )
    return state


def describe_error(error: Exception) -> str:
    """Shortens an error of OpenSpiel, dropping its source location and its list of every game."""
    if isinstance(error, UnsupportedGame):
        return str(error)
    reason = "it is too large" if isinstance(error, MemoryError) else str(error).partition("\n")[0]
    reason = re.sub(r"^\S+\.(cc|h):\d+ (.*)", r"OpenSpiel requires \2", reason)
    return f"cannot be loaded: {reason.partition('. Available')[0].rstrip('.'):.200}. Check its parameters"


def search_obstacles(game: Any, kinds: Any) -> list[str]:
    """Why a tree search cannot play the game, if it cannot. `kinds` is OpenSpiel's `GameType`."""
    kind = game.get_type()
    obstacles = {
        "is not for two players": game.num_players() != 2,
        "hides information": kind.information != kinds.Information.PERFECT_INFORMATION,
        "has chance moves": kind.chance_mode != kinds.ChanceMode.DETERMINISTIC,
        "is not zero-sum": kind.utility not in (kinds.Utility.ZERO_SUM, kinds.Utility.CONSTANT_SUM),
        "has no observation tensor": not kind.provides_observation_tensor,
    }
    return [obstacle for obstacle, is_there in obstacles.items() if is_there]


def _play_at_random(game: Any) -> None:
    rng, deadline = random.Random(0), time.process_time() + _TRIAL_SECONDS
    state = first_state(game, rng)
    if state.is_terminal():
        raise ValueError("it is over before its first move")
    has_board = game.get_type().provides_observation_tensor
    if has_board and min(game.observation_tensor_shape(), default=1) < 1:
        raise ValueError("its board has no size")
    for _ in range(_TRIAL_MOVES):
        if not (legal := state.legal_actions()):
            raise ValueError("it has a position in which nobody can move or has won")
        (state.observation_tensor if has_board else state.information_state_tensor)()
        state.apply_action(rng.choice(legal))
        if after_chance(state, rng).is_terminal():
            state = first_state(game, rng)
        if time.process_time() > deadline:
            return


def _try_out(name: str, text: str, parameters: dict[str, Any]) -> str:
    """Returns what is wrong with the game, or ""."""
    if sys.platform == "linux":
        import resource

        for limit, most in ((resource.RLIMIT_DATA, _TRIAL_BYTES), (resource.RLIMIT_CORE, 0)):
            if not 0 <= resource.getrlimit(limit)[0] < most:
                resource.setrlimit(limit, (most, most))
    pyspiel = importlib.import_module("pyspiel")
    try:
        for kind in pyspiel.registered_games():  # one that the user's own code registers is not among them
            if kind.short_name == name:
                _play_at_random(load_game(pyspiel, kind, text, parameters))
    except Exception as error:  # the C++ code raises many kinds
        return describe_error(error)
    return ""


if __name__ == "__main__":
    print(json.dumps(_try_out(*json.load(sys.stdin))))
