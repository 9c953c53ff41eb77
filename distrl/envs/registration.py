"""Carries a Gymnasium id that a script or its imports registered to processes that have not.

The registration travels with the config, as `env_args.__spec__`.
"""

import dataclasses
import functools
import runpy
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from distrl.core.errors import InputError

SPEC = "__spec__"
ENTRY_POINTS = ("entry_point", "vector_entry_point")
_FIELDS = ("id", *ENTRY_POINTS, "kwargs", "max_episode_steps", "order_enforce")


def find_spec(env_id: str) -> EnvSpec | None:
    """Looks an id up. One without a version stands for the latest."""
    versions = (spec for spec in gym.registry.values() if spec.id == f"{env_id}-v{spec.version}")
    return gym.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0, default=None)


def is_known_everywhere(spec: EnvSpec) -> bool:
    """Whether every process has this registration. A script may have changed a built-in one."""
    return spec.namespace in ("distrl", "ALE") or spec == _default_registry().get(spec.id)


def as_fields(spec: EnvSpec) -> dict[str, Any]:
    wrappers = [dict(vars(one)) for one in spec.additional_wrappers]
    return {name: getattr(spec, name) for name in _FIELDS} | {"additional_wrappers": wrappers}


def from_fields(fields: Any) -> EnvSpec:
    try:
        spec = EnvSpec(**fields)
        wrappers = tuple(WrapperSpec(**one) for one in fields.get("additional_wrappers", ()))
        if not (isinstance(spec.entry_point, str) and isinstance(spec.kwargs, dict)):
            raise TypeError("it needs an entry_point as module:name, and kwargs by name")
    except (TypeError, gym.error.Error) as error:
        raise InputError(f"env_args.{SPEC} is not a registration of Gymnasium: {error}. Remove it.") from None
    return dataclasses.replace(spec, additional_wrappers=wrappers)


@functools.cache
def _default_registry() -> dict[str, EnvSpec]:
    """Returns Gymnasium's own ids, by having it register them again in an empty registry."""
    shared, registration.registry = registration.registry, {}
    try:
        runpy.run_path(gym.envs.__file__)
        return registration.registry
    finally:
        registration.registry = shared
