"""Gives child processes an environment that a script or notebook passes to `distrl.train`.

A callable that they can import becomes its `module:name`. A Gymnasium id that the script has registered
travels with the config, as `env_args.__spec__`. Anything else is pickled, but only as the user's own code on
its way down a pipe to their own child process. The pickle is never stored, and never crosses a socket.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from distrl.core.arguments import UnsupportedValue, encoded
from distrl.core.consent import give_consent
from distrl.core.errors import InputError
from distrl.core.modules import find_callable

MAX_PICKLE_BYTES = 256 << 20
SCRIPT_PREFIX = "__main__:"  # how the name of a pickled environment starts
SPEC = "__spec__"
_ENTRY_POINTS = ("entry_point", "vector_entry_point")
_FIELDS = ("id", *_ENTRY_POINTS, "kwargs", "max_episode_steps", "order_enforce")
_ADDED_BY_PYTHON = ("__", "_abc_")  # prefixes of a class's attributes


@dataclass(frozen=True)
class PickledEnv:
    """A callable or a registration that a child process cannot import by name."""

    name: str  # the config's `env`
    make: Callable[..., Any] | EnvSpec | None = None  # None in a child process, which has only `pickled`
    pickled: bytes = b""  # `make`, and the `EnvSpec`s of the ids that it names
    fingerprint: str = ""  # tells it from others of the same name

    @functools.cached_property
    def content(self) -> Callable[..., Any] | EnvSpec:
        """Unpickles it on first use, when an actor can report a failure to its learner."""
        if self.make is not None:
            return self.make
        loaded: tuple[Callable[..., Any] | EnvSpec, list[EnvSpec]] = pickle.loads(self.pickled)
        make, specs = loaded
        gym.registry.update({spec.id: spec for spec in specs})
        return make


_in_use: ContextVar[PickledEnv | None] = ContextVar("pickled_env", default=None)


@contextlib.contextmanager
def using(pickled_env: PickledEnv | None) -> Iterator[None]:
    """Within the block, its name resolves to it. Names such as `<lambda>` repeat, so none is kept."""
    token = _in_use.set(pickled_env)
    try:
        yield
    finally:
        _in_use.reset(token)


def find_pickled_env(name: str) -> PickledEnv | None:
    """Returns the environment behind a name that starts with `__main__:`, and None for other names."""
    if not name.startswith(SCRIPT_PREFIX):
        return None
    if (pickled_env := _in_use.get()) and pickled_env.name == name:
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
    """Returns Gymnasium's own ids, by having it register them again in an empty registry."""
    shared, registration.registry = registration.registry, {}
    try:
        runpy.run_path(gym.envs.__file__)
        return registration.registry
    finally:
        registration.registry = shared


class EnvName(NamedTuple):
    name: str
    arguments: dict[str, Any]  # a partial's keywords, or an id's registration
    pickled_env: PickledEnv | None  # if the name cannot be imported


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
    entries = {key: _entry_name(entry) for key in _ENTRY_POINTS if (entry := getattr(spec, key))}
    if all([*entries.values(), *(_entry_name(one.entry_point) for one in spec.additional_wrappers)]):
        wrappers = [dict(vars(one)) for one in spec.additional_wrappers]
        fields = {key: getattr(spec, key) for key in _FIELDS} | {"additional_wrappers": wrappers} | entries
        with contextlib.suppress(UnsupportedValue):
            return EnvName(name, {SPEC: encoded(fields)}, None)
    spec, name = _with_loaded_entries(spec), SCRIPT_PREFIX + name
    return EnvName(name, {}, _pickle_env(name, spec, spec.entry_point or spec.vector_entry_point))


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
    name = SCRIPT_PREFIX + getattr(inner, "__name__", type(inner).__name__)
    return EnvName(name, arguments, _pickle_env(name, make, inner))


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
            if len(pickled) <= MAX_PICKLE_BYTES:
                # The script may have registered the ids that the pickle mentions; an actor has not.
                specs = [spec for spec in gym.registry.values() if spec.id.encode() in pickled]
                pickled = cloudpickle.dumps((make, list(map(_with_loaded_entries, specs))))
                fingerprint = _fingerprint(make, pickled)
    except Exception as error:
        raise InputError(
            f"env '{name}' cannot be handed to the actors: {error}. Create that object inside the callable "
            "and not outside it, or put the callable in a module."
        ) from None
    if len(pickled) > MAX_PICKLE_BYTES:
        raise InputError(
            f"env '{name}' refers to {len(pickled) >> 20:,} MiB of data; the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Let it load the data from a file."
        )
    return PickledEnv(name, make, pickled, fingerprint)


def _with_loaded_entries(spec: EnvSpec) -> EnvSpec:
    """Replaces entry points by their objects, since their module may be `__main__`."""
    loaded: dict[str, Any] = {}
    for key in _ENTRY_POINTS:
        if isinstance(entry := getattr(spec, key), str):
            module_name, _, name = entry.partition(":")
            loaded[key] = find_callable(sys.modules.get(module_name), name) or entry
    return dataclasses.replace(spec, **loaded)


def _fingerprint(make: Callable[..., Any] | EnvSpec, pickled: bytes) -> str:
    try:
        _StablePickler(stable := io.BytesIO()).dump(make)
    except Exception:  # it calls the user's `__repr__` on the members of sets
        return hashlib.sha256(pickled).hexdigest()
    return hashlib.sha256(stable.getvalue()).hexdigest()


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
