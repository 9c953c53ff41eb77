"""Looks inside an environment's objects for what its interface does not show."""

import inspect
import operator
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distrl.core.errors import InputError

# Gymnasium, Gym, Stable-Baselines3, Tianshou and the copies of their code agree on these names.
_STATISTICS = {"obs_rms": "observations", "return_rms": "rewards", "ret_rms": "rewards"}
_SWITCHES = ("update_running_mean", "training", "update_obs_rms")
_HARMS = {
    "observations": "the trained policy would lack them",
    "rewards": "every return that is reported would be in their changing units",
}
_PLAIN_TYPES_FROM = ("builtins", "collections", "itertools")


def require_no_normalizer(name: str, env: Any) -> None:
    """Refuses a wrapper that normalises by running statistics, which no checkpoint would hold.

    One whose statistics are frozen is a fixed function, and may stay.
    """
    for layer in _nested_envs(env):
        kinds = {kind: None for key, kind in _STATISTICS.items() if key in vars(layer)}
        if kinds and all(getattr(layer, key) for key in _SWITCHES if _has_own(layer, key)):
            raise InputError(
                f"env '{name}' has the wrapper {type(layer).__name__}, which scales {' and '.join(kinds)} by "
                f"running statistics. Each copy would have its own, and {_HARMS[next(iter(kinds))]}. Remove "
                "it, and any wrapper that clips its output: distrl normalises both observations and rewards."
            )


def _nested_envs(env: Any) -> Iterator[Any]:
    """Yields the environment and all that it holds, as a wrapper, a vector or an adapter does."""
    seen, waiting = set(), [env]
    while waiting:
        if id(layer := waiting.pop()) in seen or not hasattr(layer, "__dict__"):
            continue
        seen.add(id(layer))
        yield layer
        for value in vars(layer).values():
            held = value.values() if isinstance(value, dict) else value
            held = held if isinstance(value, dict | list | tuple) else [value]
            if _is_env(next(iter(held), None)):
                waiting += filter(_is_env, held)


def _is_env(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def _has_own(layer: Any, key: str) -> bool:
    """Like `hasattr`, but a wrapper does not pass the question on."""
    return key in vars(layer) or hasattr(type(layer), key)


def shared_variables(env: Any, make: Callable[..., Any] | None) -> list[tuple[str, str, int]]:
    """Summarises the plain class, module and closure variables of an environment, to detect a change.

    Copies in one process share these variables, and copies in workers would not.
    """
    return [
        (name, reprlib.repr(value), operator.length_hint(value))
        for scope in _variable_scopes(type(getattr(env, "unwrapped", env)), make)
        for name, value in scope.items()
        if not name.startswith("__") and type(value).__module__ in _PLAIN_TYPES_FROM
    ]


def _variable_scopes(kind: type, make: Callable[..., Any] | None) -> Iterator[Mapping[str, Any]]:
    for base in kind.__mro__:
        yield vars(base)
        yield getattr(sys.modules.get(base.__module__), "__dict__", {})
    # Code from a notebook belongs to no module here.
    for function in filter(inspect.isfunction, (make, getattr(kind, "__init__", None))):
        yield function.__globals__
        yield inspect.getclosurevars(function).nonlocals
