"""Refuses wrappers that normalise by running statistics, which no checkpoint would hold."""

from collections.abc import Iterator
from typing import Any

from distrl.core.errors import InputError

# Gymnasium, Gym, Stable-Baselines3, Tianshou and the copies of their code agree on these names.
_STATISTICS = {"obs_rms": "observations", "return_rms": "rewards", "ret_rms": "rewards"}
_SWITCHES = ("update_running_mean", "training", "update_obs_rms")
_HARMS = {
    "observations": "the trained policy would lack them",
    "rewards": "every return that is reported would be in their changing units",
}


def require_no_normalizer(name: str, env: Any) -> None:
    """One whose statistics are frozen is a fixed function, and may stay."""
    for layer in layers(env):
        kinds = {kind: None for key, kind in _STATISTICS.items() if key in vars(layer)}
        if kinds and all(getattr(layer, key) for key in _SWITCHES if _has(layer, key)):
            raise InputError(
                f"env '{name}' has the wrapper {type(layer).__name__}, which scales {' and '.join(kinds)} by "
                f"running statistics. Each copy would have its own, and {_HARMS[next(iter(kinds))]}. Remove "
                "it, and any wrapper that clips its output: distrl normalises both observations and rewards."
            )


def layers(env: Any) -> Iterator[Any]:
    """The environment and those that it holds, as a wrapper, a vector or an adapter does."""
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


def _has(layer: Any, key: str) -> bool:
    """Itself, and not by asking what it wraps."""
    return key in vars(layer) or hasattr(type(layer), key)
