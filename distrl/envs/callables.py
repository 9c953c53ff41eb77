"""From a callable or an id given as `env` in Python to a name that a config can hold."""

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
_HIDDEN = ("__", "_abc_")  # what Python itself adds to a class


class Named(NamedTuple):
    name: str
    arguments: dict[str, Any]  # a partial's, or an id's registration
    recipe: PickledEnv | None  # if the name cannot be imported


def name_env(env: Any) -> Named | None:
    """None for what other processes find as it is."""
    if callable(env):
        named = name_callable(env)
    elif isinstance(env, str) and (spec := find_spec(env)) and not is_known_everywhere(spec):
        named = _name_registration(env, spec)
    else:
        return None
    give_consent((named.name, named.arguments))
    return named


def _name_registration(name: str, spec: EnvSpec) -> Named:
    entries = {key: _entry_name(entry) for key in ENTRY_POINTS if (entry := getattr(spec, key))}
    if all([*entries.values(), *(_entry_name(one.entry_point) for one in spec.additional_wrappers)]):
        with contextlib.suppress(Unsendable):
            return Named(name, {SPEC: encoded(as_fields(spec) | entries)}, None)
    spec, name = _with_loaded_entries(spec), MAIN + name
    with _by_value(sys.modules.get(getattr(spec.entry_point, "__module__", ""))):
        pickled = _pickled(name, spec)
        return Named(name, {}, PickledEnv(name, spec, pickled, _fingerprint(spec, pickled)))


def _entry_name(entry: Any) -> str | None:
    """By which another process can import it."""
    if not isinstance(entry, str):
        name = _importable_name(entry)
        return None if name is None or "." in name.partition(":")[2] else name  # Gymnasium follows no dots
    module = sys.modules.get(entry.partition(":")[0])
    return entry if module is None or _is_importable(module) else None


def name_callable(make: Callable[..., Any]) -> Named:
    arguments = {}
    if type(make) is functools.partial and not make.args and _is_plain(make.keywords):
        arguments, make = make.keywords, make.func
    if name := _importable_name(make):
        return Named(name, arguments, None)
    inner = make.func if isinstance(make, functools.partial) else make
    name = MAIN + getattr(inner, "__name__", type(inner).__name__)
    with _by_value(sys.modules.get(getattr(inner, "__module__", ""))):
        pickled = _pickled(name, make)
        return Named(name, arguments, PickledEnv(name, make, pickled, _fingerprint(make, pickled)))


def require_no_instance(env: Any) -> None:
    if not isinstance(env, type) and hasattr(env, "reset") and hasattr(env, "step"):
        raise InputError(
            f"env is an instance of {type(env).__name__}, but each actor makes environments of its own. Pass "
            "the class, or a function that makes a new one, such as env=lambda: gymnasium.make(ID)."
        )


def _is_plain(value: Any) -> bool:
    """Whether a config gives it back as it is, which it would not a tuple or an array."""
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
    """By a child process. One whose top level is calling us would start another run there."""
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
    """cloudpickle takes every module but `__main__` to be importable."""
    modules = {*_running_modules(), *([home] if home and not _is_importable(home) else [])}
    with contextlib.ExitStack() as undoing:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undoing.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _pickled(name: str, make: Callable[..., Any] | EnvSpec) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(make)
        if len(pickled) <= MAX_RECIPE_BYTES:
            pickled = cloudpickle.dumps((make, list(_specs_named_in(pickled))))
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
    return pickled


def _specs_named_in(pickled: bytes) -> Iterator[EnvSpec]:
    """The script may have registered an id, or imported what does. An actor does neither."""
    return (_with_loaded_entries(spec) for spec in list(gym.registry.values()) if spec.id.encode() in pickled)


def _with_loaded_entries(spec: EnvSpec) -> EnvSpec:
    """Their module may be `__main__`."""
    loaded: dict[str, Any] = {}
    for key in ENTRY_POINTS:
        if isinstance(entry := getattr(spec, key), str):
            module_name, _, name = entry.partition(":")
            loaded[key] = find_callable(sys.modules.get(module_name), name) or entry
    return dataclasses.replace(spec, **loaded)


def _fingerprint(make: Callable[..., Any] | EnvSpec, pickled: bytes) -> str:
    """One that changes for no reason costs a new run; one that stays would resume another experiment."""
    try:
        _Essence(written := io.BytesIO()).dump(make)
    except Exception:
        return hashlib.sha256(pickled).hexdigest()
    return hashlib.sha256(written.getvalue()).hexdigest()


class _Essence(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between two runs of one script: paths, lines, ids, and the order of sets."""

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
        if not (isinstance(one, type) and self._is_copied(one)):
            return None
        if one in self._classes:
            return one.__qualname__
        self._classes.add(one)
        members = vars(one).items()
        own = {key: it for key, it in members if isinstance(it, FunctionType) or not key.startswith(_HIDDEN)}
        return one.__qualname__, one.__bases__, own

    def _is_copied(self, kind: type) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return kind.__module__ in by_value or "<locals>" in kind.__qualname__
