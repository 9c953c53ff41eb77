"""Applies a config's `wrappers` to an environment or a batched simulator."""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym

from distrl.core.arguments import decoded
from distrl.core.entries import Entry, is_garbled, split
from distrl.core.errors import InputError, blame, suggest
from distrl.core.modules import find_callable, top_package
from distrl.core.script_code import importable_name, is_script_name, known_code, script_object
from distrl.core.signatures import as_annotated, require_matching_arguments
from distrl.envs.batched import close_simulator, is_batched
from distrl.envs.trust import import_env

EXAMPLE = "{gymnasium.wrappers:TimeLimit: {max_episode_steps: 100}}"


class WrapperCall:
    """One entry of `wrappers`: a class or function that takes an environment and returns another."""

    def __init__(self, entry: Entry) -> None:
        self.name, given = split(entry)
        if is_garbled(self.name, given):
            raise InputError(
                f"The wrapper {entry!r} cannot be read. Write a list in brackets, with a space after each "
                f"colon before a value: [gymnasium.wrappers:FlattenObservation, {EXAMPLE}]."
            )
        arguments = {key: decoded(one) for key, one in given.items()}
        self._wrap = wrap = _find(self.name, arguments)
        with suppress(ValueError):  # a function in C may have no signature
            require_matching_arguments(
                wrap, arguments, f"The arguments do not fit the wrapper '{self.name}'", 1
            )
        self._arguments = as_annotated(wrap, arguments)

    def __call__(self, env: Any) -> Any:
        if misfit := _misfit(getattr(self._wrap, "func", self._wrap), env):  # a partial has `func`
            meant, fix = misfit
            raise InputError(f"The wrapper '{self.name}' is for {meant}, but `env` is {_kind(env)}. {fix}.")
        with blame("wrapper", self.name):
            try:
                wrapped = self._wrap(env, **copy.deepcopy(self._arguments))
            except gym.error.DependencyNotInstalled as error:
                raise InputError(f"The wrapper '{self.name}' needs a missing package: {error}") from None
        if (found := _kind(wrapped)) != _kind(env) and not (has_agents(env) and has_agents(wrapped)):
            raise InputError(
                f"The wrapper '{self.name}' was given {_kind(env)}, but returned {found}. Let it return the "
                "wrapped environment."
            )
        return wrapped


def apply_wrappers(env: Any, wrappers: Sequence[WrapperCall]) -> Any:
    """Wraps `env`, the first wrapper innermost. If one fails, `env` is closed."""
    try:
        for wrapper in wrappers:
            env = wrapper(env)
    except BaseException:
        with suppress(Exception):
            close_simulator(env)
        raise
    return env


def _find(name: str, arguments: dict[str, Any]) -> Callable[..., Any]:
    if is_script_name(name):
        found = script_object(name, "wrapper")
        # A stored name gains no trust from what the script has imported.
        if not known_code(name) and (imported := importable_name(found)):
            import_env(imported, arguments, "wrapper")
        return found
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        module_name, _, attribute = name.rpartition(".")
        hint = suggest(attribute, gym.wrappers.__all__).replace("'", "'gymnasium.wrappers:", 1)
        hint = f" Did you mean '{module_name}:{attribute}'?" if module_name else hint
        raise InputError(f"The wrapper '{name}' should be named as module:Class.{hint}")
    with blame("wrapper", name):
        module = import_env(name, arguments, "wrapper")
        wrap = find_callable(module, attribute)
    if wrap is None:
        raise InputError(f"wrapper '{name}': the module has no such class.{suggest(attribute, dir(module))}")
    return wrap


def _misfit(wrapper: Any, env: Any) -> tuple[str, str] | None:
    """What a class is meant for and the fix, if that is not `env`. It might accept it, and go wrong later."""
    if not isinstance(wrapper, type):
        return None

    def fix_in(module: Any, can_serve: bool) -> str:
        is_there = can_serve and wrapper.__name__ in module.__all__
        return f"Use {module.__name__}:{wrapper.__name__}" if is_there else "Use a wrapper for that kind"

    is_vector = isinstance(env, gym.vector.VectorEnv)
    is_single = not (is_batched(env) or has_agents(env))
    if issubclass(wrapper, gym.vector.VectorEnv) and not is_vector:
        return "a gymnasium.vector.VectorEnv", fix_in(gym.wrappers, is_single)
    if issubclass(wrapper, gym.Env) and has_agents(env):
        base = "BaseWrapper" if is_turn_based(env) else "BaseParallelWrapper"
        return "a single agent", f"Use a subclass of PettingZoo's {base}, or SuperSuit"
    # Isaac Lab's simulators are a `gymnasium.Env`, and have wrappers of their own.
    may_be_its_own = isinstance(env, gym.Env) and top_package(wrapper.__module__) != "gymnasium"
    if issubclass(wrapper, gym.Env) and is_batched(env) and not may_be_its_own:
        return "a single environment", fix_in(gym.wrappers.vector, is_vector)
    return None


def has_agents(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # whoever made such an environment has imported it
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)


def is_turn_based(env: Any) -> bool:
    return has_agents(env) and isinstance(env, sys.modules["pettingzoo"].AECEnv)


def _kind(env: Any) -> str:
    if has_agents(env):
        return f"a PettingZoo {'turn-based' if is_turn_based(env) else 'parallel'} environment"
    if is_batched(env):
        return "a batched simulator"
    return "a single environment" if isinstance(env, gym.Env) else type(env).__name__
