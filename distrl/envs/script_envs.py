"""Names an environment that a script or notebook passes to `distrl.train`, so that actors can make it.

A callable that they can import becomes its `module:name`. A Gymnasium id that the script has registered
travels with the config, as `env_args.__spec__`. Anything else goes the way of `distrl.core.script_code`.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from distrl.core.arguments import UnsupportedValue, encoded
from distrl.core.consent import give_consent
from distrl.core.entries import Entry, split
from distrl.core.errors import InputError
from distrl.core.modules import parse
from distrl.core.script_code import (
    ENTRY_POINTS,
    SCRIPT_PREFIX,
    PickledCode,
    find_script_code,
    importable_name,
    is_importable,
    known_code,
    pickle_callable,
    pickle_code,
    with_loaded_entries,
)

SPEC = "__spec__"
_FIELDS = ("id", *ENTRY_POINTS, "kwargs", "max_episode_steps", "order_enforce")


class EnvKeys(Protocol):
    """The keys of a config that say how to make its environments."""

    @property
    def env(self) -> str: ...

    @property
    def env_args(self) -> Mapping[str, Any]: ...

    @property
    def wrappers(self) -> Sequence[Entry]: ...


class EnvRecipe(NamedTuple):
    """`EnvKeys` for a child process, with the code of a script that they name."""

    env: str
    env_args: Mapping[str, Any]
    wrappers: Sequence[Entry] = ()
    code: Sequence[PickledCode] = ()

    @classmethod
    def of(cls, keys: EnvKeys) -> "EnvRecipe":
        wrappers = (find_script_code(split(one)[0], "wrapper") for one in keys.wrappers)
        code = [*filter(None, (find_pickled_env(keys.env), *wrappers))]
        return cls(keys.env, keys.env_args, keys.wrappers, code)


def find_pickled_env(name: str) -> PickledCode | None:
    """Returns the environment behind a name that starts with `__main__:`, and None for other names."""
    if not name.startswith(SCRIPT_PREFIX):
        return None
    if pickled_env := known_code(name):
        return pickled_env
    own = name.removeprefix(SCRIPT_PREFIX)
    moved = f"my_env:{own if '-v' in own else 'make'}"  # an id is registered there too
    raise InputError(
        f"env '{name}' is part of a script or notebook, and another process cannot import '__main__'. There, "
        "pass it to distrl.train as before, which also resumes. For anything else, put it in a module that "
        f"starts no run, such as my_env.py, and name it: --env {moved} for `distrl eval` and `distrl play`, "
        f"env={moved} for `distrl train` and for a learner that `distrl actor` is to join."
    )


def find_spec(env_id: str) -> EnvSpec | None:
    """Looks an id up. One without a version stands for the latest."""
    versions = (spec for spec in gym.registry.values() if spec.id == f"{env_id}-v{spec.version}")
    return gym.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0, default=None)


def spec_from_fields(fields: Any) -> EnvSpec:
    try:
        spec = EnvSpec(**fields)
        wrappers = tuple(WrapperSpec(**one) for one in fields.get("additional_wrappers", ()))
        if not (
            isinstance(spec.entry_point or spec.vector_entry_point, str) and isinstance(spec.kwargs, dict)
        ):
            raise TypeError("it needs an entry_point as module:name, and kwargs by name")
    except (TypeError, gym.error.Error) as error:
        raise InputError(f"env_args.{SPEC} is not a registration of Gymnasium: {error}. Remove it.") from None
    return dataclasses.replace(spec, additional_wrappers=wrappers)


def _is_known_everywhere(spec: EnvSpec) -> bool:
    """Whether every process has this registration. A script may have changed a built-in one."""
    return spec.namespace in ("distrl", "ALE") or spec == _default_registry().get(spec.id)


@functools.cache
def _default_registry() -> dict[str, EnvSpec]:
    """Returns Gymnasium's own ids, by running its list of them again. Other threads may use its registry."""
    specs: dict[str, EnvSpec] = {}

    def register(id: str, **fields: Any) -> None:
        specs[id] = EnvSpec(id, **fields)

    module = parse(inspect.getsource(gym.envs).encode())
    assert module
    module.body = [one for one in module.body if not isinstance(one, ast.ImportFrom)]
    exec(compile(module, gym.envs.__file__, "exec"), vars(gym.envs) | {"register": register})
    return specs


class EnvName(NamedTuple):
    name: str
    arguments: dict[str, Any]  # a partial's keywords, or an id's registration
    pickled_env: PickledCode | None  # if the name cannot be imported


def name_env(env: Any) -> EnvName | None:
    """Returns None for a name that other processes can already resolve."""
    if callable(env):
        named = name_callable(env)
    elif isinstance(env, str) and (spec := find_spec(env)) and not _is_known_everywhere(spec):
        named = _name_registration(env, spec)
    else:
        return None
    give_consent((named.name, named.arguments))
    return named


def _name_registration(name: str, spec: EnvSpec) -> EnvName:
    entries = {key: _entry_name(entry) for key in ENTRY_POINTS if (entry := getattr(spec, key))}
    if all([*entries.values(), *(_entry_name(one.entry_point) for one in spec.additional_wrappers)]):
        wrappers = [dict(vars(one)) for one in spec.additional_wrappers]
        fields = {key: getattr(spec, key) for key in _FIELDS} | {"additional_wrappers": wrappers} | entries
        with contextlib.suppress(UnsupportedValue):
            return EnvName(name, {SPEC: encoded(fields)}, None)
    spec, name = with_loaded_entries(spec), SCRIPT_PREFIX + name
    return EnvName(name, {}, pickle_code(name, "env", spec, spec.entry_point or spec.vector_entry_point))


def _entry_name(entry: Any) -> str | None:
    """Returns the name by which another process can import an entry point, if there is one."""
    if not isinstance(entry, str):
        name = importable_name(entry)
        return None if name is None or "." in name.partition(":")[2] else name  # Gymnasium follows no dots
    module = sys.modules.get(entry.partition(":")[0])
    return entry if module is None or is_importable(module) else None


def name_callable(make: Callable[..., Any]) -> EnvName:
    arguments = {}
    if type(make) is functools.partial and not make.args and _is_plain(make.keywords):
        arguments, make = make.keywords, make.func
    if name := importable_name(make):
        return EnvName(name, arguments, None)
    code = pickle_callable(make, "env")
    return EnvName(code.name, arguments, code)


def require_no_instance(env: Any) -> None:
    can_start = hasattr(env, "reset") or hasattr(env, "get_observations")
    if not isinstance(env, type) and can_start and hasattr(env, "step"):
        raise InputError(
            f"env is an instance of {type(env).__name__}, but each actor makes environments of its own. Pass "
            "the class, or a function that makes a new one, such as env=lambda: gymnasium.make(ID)."
        )


def _is_plain(value: Any) -> bool:
    """Whether a config stores the value exactly, which it does not for a tuple or an array."""
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False
