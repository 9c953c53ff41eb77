"""Gives a callable or a Gymnasium id that is passed as `env` in Python a name that a config can hold."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from distrl.core.arguments import Unsendable, encoded
from distrl.core.consent import give_consent
from distrl.core.errors import InputError
from distrl.core.modules import find_callable
from distrl.envs.recipe import MAIN, PickledEnv
from distrl.envs.registration import ENTRY_POINTS, SPEC, as_fields, find_spec, is_known_everywhere

MAX_RECIPE_BYTES = 256 << 20
_ADDED_BY_PYTHON = ("__", "_abc_")  # prefixes of a class's attributes


class EnvName(NamedTuple):
    name: str
    arguments: dict[str, Any]  # a partial's keywords, or an id's registration
    recipe: PickledEnv | None  # if the name cannot be imported


def name_env(env: Any) -> EnvName | None:
    """Returns None for a name that other processes can already resolve."""
    if callable(env):
        named = name_callable(env)
    elif isinstance(env, str) and (spec := find_spec(env)) and not is_known_everywhere(spec):
        named = _name_registration(env, spec)
    else:
        return None
    give_consent((named.name, named.arguments))
    return named


def _name_registration(name: str, spec: EnvSpec) -> EnvName:
    entries = {key: _entry_name(entry) for key in ENTRY_POINTS if (entry := getattr(spec, key))}
    if all([*entries.values(), *(_entry_name(one.entry_point) for one in spec.additional_wrappers)]):
        with contextlib.suppress(Unsendable):
            return EnvName(name, {SPEC: encoded(as_fields(spec) | entries)}, None)
    spec, name = _with_loaded_entries(spec), MAIN + name
    return EnvName(name, {}, _pickle_env(name, spec, spec.entry_point))


def _entry_name(entry: Any) -> str | None:
    """Returns the name by which another process can import an entry point, if there is one."""
    if not isinstance(entry, str):
        name = _importable_name(entry)
        return None if name is None or "." in name.partition(":")[2] else name  # Gymnasium follows no dots
    module = sys.modules.get(entry.partition(":")[0])
    return entry if module is None or _is_importable(module) else None


def name_callable(make: Callable[..., Any]) -> EnvName:
    arguments = {}
    if type(make) is functools.partial and not make.args and _is_plain(make.keywords):
        arguments, make = make.keywords, make.func
    if name := _importable_name(make):
        return EnvName(name, arguments, None)
    inner = make.func if isinstance(make, functools.partial) else make
    name = MAIN + getattr(inner, "__name__", type(inner).__name__)
    return EnvName(name, arguments, _pickle_env(name, make, inner))


def require_no_instance(env: Any) -> None:
    if not isinstance(env, type) and hasattr(env, "reset") and hasattr(env, "step"):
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


def _importable_name(thing: Any) -> str | None:
    module, name = sys.modules.get(getattr(thing, "__module__", "")), getattr(thing, "__qualname__", "")
    if module and find_callable(module, name) is thing and _is_importable(module):
        return f"{module.__name__}:{name}"
    return None


def _is_importable(module: ModuleType) -> bool:
    """Whether a child process can import it. A module that is calling us would start another run."""
    if module.__name__ == "__main__" or module in _running_modules():
        return False
    top = module.__name__.partition(".")[0]
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    found = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    is_same = loaded is not None and found is not None and loaded.origin == found.origin
    return is_same and all(part.isidentifier() for part in module.__name__.split("."))


def _running_modules() -> list[ModuleType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = {frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"}
    return [sys.modules[name] for name in names if name in sys.modules]


@contextlib.contextmanager
def _by_value(home: ModuleType | None) -> Iterator[None]:
    """Has cloudpickle copy the code of modules that a child cannot import, as it does for `__main__`."""
    modules = {*_running_modules(), *([home] if home and not _is_importable(home) else [])}
    with contextlib.ExitStack() as undoing:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undoing.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _pickle_env(name: str, make: Callable[..., Any] | EnvSpec, creator: Any) -> PickledEnv:
    """`creator` is the class or function inside `make`."""
    try:
        with _by_value(sys.modules.get(getattr(creator, "__module__", ""))):
            pickled = cloudpickle.dumps(make)
            if len(pickled) <= MAX_RECIPE_BYTES:
                pickled = cloudpickle.dumps((make, list(_specs_named_in(pickled))))
                _StablePickler(stable := io.BytesIO()).dump(make)
                fingerprint = hashlib.sha256(stable.getvalue()).hexdigest()
    except Exception as error:
        raise InputError(
            f"env '{name}' cannot be handed to the actors: {error}. Create that object inside the callable "
            "and not outside it, or put the callable in a module."
        ) from None
    if len(pickled) > MAX_RECIPE_BYTES:
        raise InputError(
            f"env '{name}' refers to {len(pickled) >> 20:,} MiB of data; the limit is "
            f"{MAX_RECIPE_BYTES >> 20} MiB. Let it load the data from a file."
        )
    return PickledEnv(name, make, pickled, fingerprint)


def _specs_named_in(pickled: bytes) -> Iterator[EnvSpec]:
    """Finds the ids that a pickle mentions. The script may have registered them; an actor has not."""
    return (_with_loaded_entries(spec) for spec in list(gym.registry.values()) if spec.id.encode() in pickled)


def _with_loaded_entries(spec: EnvSpec) -> EnvSpec:
    """Replaces entry points by their objects, since their module may be `__main__`."""
    loaded: dict[str, Any] = {}
    for key in ENTRY_POINTS:
        if isinstance(entry := getattr(spec, key), str):
            module_name, _, name = entry.partition(":")
            loaded[key] = find_callable(sys.modules.get(module_name), name) or entry
    return dataclasses.replace(spec, **loaded)


class _StablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles without what differs between two runs of a script: paths, line numbers, ids and set order.

    A plain cloudpickle holds all of those, and `inspect.getsource` sees neither the values that code refers
    to nor a class in a notebook. The digest of this pickle is part of a run's default directory name, so any
    change to its bytes keeps stored runs from being resumed.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._classes: set[type] = set()

    def persistent_id(self, one: Any) -> Any:
        if isinstance(one, CodeType):
            return one.co_code, one.co_consts, one.co_names
        if isinstance(one, set | frozenset):
            return sorted(map(repr, one))
        if isinstance(one, dict) and one.keys() >= {"__name__", "__package__"}:  # a function's module
            return one["__name__"]
        if not (isinstance(one, type) and self._is_pickled_by_value(one)):
            return None
        if one in self._classes:
            return one.__qualname__
        self._classes.add(one)
        members = vars(one).items()
        own = {
            key: it
            for key, it in members
            if isinstance(it, FunctionType) or not key.startswith(_ADDED_BY_PYTHON)
        }
        return one.__qualname__, one.__bases__, own

    def _is_pickled_by_value(self, kind: type) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return kind.__module__ in by_value or "<locals>" in kind.__qualname__
