"""Gives child processes the classes and callables of a script or notebook, which they cannot import.

Such code is pickled, but only as the user's own code on its way down a pipe to their own child process. The
pickle is never stored, and never crosses a socket. A config holds only a name: `__main__:Maze` for an
environment, and for other code one that ends in its fingerprint, as `__main__:Encoder@1a2b3c4d` does.
"""

import contextlib
import dataclasses
import functools
import io
import logging
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from distrl.core.code_fingerprint import code_fingerprint
from distrl.core.errors import InputError
from distrl.core.modules import find_callable, top_package

log = logging.getLogger(__name__)

MAX_PICKLE_BYTES = 256 << 20
SCRIPT_PREFIX = "__main__:"  # how the name of pickled code starts
ENTRY_POINTS = ("entry_point", "vector_entry_point")
_DIGITS = 8  # of a fingerprint in a name
_FINGERPRINTED = re.compile(rf"({SCRIPT_PREFIX}[^@\s]+)@[0-9a-f]{{{_DIGITS}}}")


@dataclass(frozen=True)
class PickledCode:
    """A class, a callable or an environment's registration that a child process cannot import by name."""

    name: str  # in the config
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

    def as_pickled(self, kind: str) -> "PickledCode":
        """Itself, or a copy if a value that it refers to, such as a loop's variable, has changed since."""
        if not callable(self.make):
            return self
        with contextlib.suppress(InputError):
            if pickle_callable(self.make, kind).fingerprint == self.fingerprint:
                return self
        return dataclasses.replace(self, make=_CopyingUnpickler(io.BytesIO(self.pickled)).load()[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledCode, (self.name, None, self.pickled, self.fingerprint)


_kept: dict[str, PickledCode] = {}  # by a name that means the same for the whole life of this process
_by_value_lock = threading.RLock()  # cloudpickle has one such list for all threads
_in_use: ContextVar[PickledCode | None] = ContextVar("script_code", default=None)


@contextlib.contextmanager
def using(code: PickledCode | None) -> Iterator[None]:
    """Within the block, its name resolves to it. This is for an environment, whose name may repeat."""
    token = _in_use.set(code)
    try:
        yield
    finally:
        _in_use.reset(token)


def receive_from_parent(code: Iterable[PickledCode]) -> None:
    _kept.update({one.name: one for one in code})


def keep_for_children(make: Callable[..., Any], kind: str) -> str:
    """Returns the name under which this process and its children find `make` from now on."""
    code = pickle_callable(make, kind)
    name = f"{code.name}@{code.fingerprint[:_DIGITS]}"
    _kept[name] = dataclasses.replace(code, name=name)
    return name


def is_script_name(name: str) -> bool:
    return name.startswith(SCRIPT_PREFIX)


def without_fingerprints(text: str) -> str:
    """Whether code has changed is for the run's code digest to say, so configs are compared in this form."""
    return _FINGERPRINTED.sub(r"\1", text)


def known_code(name: str) -> PickledCode | None:
    in_use = _in_use.get()
    return in_use if in_use and in_use.name == name else _kept.get(name)


def find_script_code(name: str, kind: str) -> PickledCode | None:
    """Returns the wrapper, connector or encoder behind a name that starts with `__main__:`, or None.

    For a run that another process trained, it is what this script or notebook has under the same name.
    """
    if not is_script_name(name):
        return None
    if code := known_code(name):
        return code
    bare = without_fingerprints(name).removeprefix(SCRIPT_PREFIX)
    main = sys.modules["__main__"]
    found: Any = None if top_package(str(main.__package__)) == "distrl" else vars(main).get(bare)
    if callable(found) and getattr(found, "__name__", None) == bare:
        code = dataclasses.replace(pickle_callable(found, kind), name=name)
        is_same = name.endswith(f"@{code.fingerprint[:_DIGITS]}")
        # A stored name must not call any function that the script happens to have.
        if is_same or isinstance(found, type):
            if not is_same and name != without_fingerprints(name) and not importable_name(found):
                _warn_of_change(kind, bare, code.fingerprint)
            return code
    raise InputError(
        f"{kind} '{name}' is part of a script or notebook, and this process does not have it. In Python, "
        "first run the code that defines it; for a lambda or a partial, also the call of distrl.train, which "
        f"resumes. For a command, or for `distrl actor`, put it in a module such as my_{kind}.py, and train "
        f"with the name my_{kind}:{bare if bare.isidentifier() else 'wrap'}."
    )


def script_object(name: str, kind: str) -> Callable[..., Any]:
    code = find_script_code(name, kind)
    found = code and code.as_pickled(kind).content
    assert callable(found)
    return found


@functools.cache
def _warn_of_change(kind: str, name: str, fingerprint: str) -> None:
    log.warning("The %s %s has changed since the run was trained. Its present code is used.", kind, name)


def pickle_callable(make: Callable[..., Any], kind: str) -> PickledCode:
    inner = make.func if isinstance(make, functools.partial) else make
    return pickle_code(SCRIPT_PREFIX + getattr(inner, "__name__", type(inner).__name__), kind, make, inner)


def importable_name(thing: Any) -> str | None:
    module, name = sys.modules.get(getattr(thing, "__module__", "")), getattr(thing, "__qualname__", "")
    if module and find_callable(module, name) is thing and is_importable(module):
        return f"{module.__name__}:{name}"
    return None


def is_importable(module: ModuleType) -> bool:
    """Whether a child process can import it. A module that is calling us would start another run."""
    if module.__name__ == "__main__" or module in _running_modules():
        return False
    top = module.__name__.partition(".")[0]
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    found = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    is_same = loaded is not None and found is not None and loaded.origin == found.origin
    return is_same and all(part.isidentifier() for part in module.__name__.split("."))


def module_frames() -> list[FrameType]:
    """Those of the modules whose top level is being run. In a tuner's thread, the main thread has them."""
    tops = sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)
    frames = (frame for top in filter(None, tops) for frame, _ in traceback.walk_stack(top))
    return [frame for frame in frames if frame.f_code.co_name == "<module>"]


def _running_modules() -> list[ModuleType]:
    names = {frame.f_globals.get("__name__") for frame in module_frames()}
    return [sys.modules[name] for name in names if name in sys.modules]


@contextlib.contextmanager
def _by_value(home: ModuleType | None) -> Iterator[None]:
    """Has cloudpickle copy the code of modules that a child cannot import, as it does for `__main__`."""
    modules = {*_running_modules(), *([home] if home and not is_importable(home) else [])}
    with _by_value_lock, contextlib.ExitStack() as undoing:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undoing.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def pickle_code(name: str, kind: str, make: Callable[..., Any] | EnvSpec, creator: Any) -> PickledCode:
    """`creator` is the class or function inside `make`."""
    try:
        with _by_value(sys.modules.get(getattr(creator, "__module__", ""))):
            pickled = cloudpickle.dumps(make)
            if len(pickled) <= MAX_PICKLE_BYTES:
                # The script may have registered the ids that the pickle mentions; an actor has not.
                specs = [spec for spec in gym.registry.values() if spec.id.encode() in pickled]
                pickled = cloudpickle.dumps((make, list(map(with_loaded_entries, specs))))
                fingerprint = code_fingerprint(make, pickled)
    except Exception as error:
        raise InputError(
            f"{kind} '{name}' cannot be handed to the actors: {error}. Create that object inside the "
            "callable and not outside it, or put the callable in a module."
        ) from None
    if len(pickled) > MAX_PICKLE_BYTES:
        raise InputError(
            f"{kind} '{name}' refers to {len(pickled) >> 20:,} MiB of data; the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Let it load the data from a file."
        )
    return PickledCode(name, make, pickled, fingerprint)


def with_loaded_entries(spec: EnvSpec) -> EnvSpec:
    """Replaces entry points by their objects, since their module may be `__main__`."""
    loaded: dict[str, Any] = {}
    for key in ENTRY_POINTS:
        if isinstance(entry := getattr(spec, key), str):
            module_name, _, name = entry.partition(":")
            loaded[key] = find_callable(sys.modules.get(module_name), name) or entry
    return dataclasses.replace(spec, **loaded)


class _CopyingUnpickler(pickle.Unpickler):
    """Makes new classes. In the process that has pickled them, cloudpickle would overwrite the originals."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if top_package(module) == "cloudpickle" and name == "_make_skeleton_class":
            return lambda *arguments: found(*arguments[:4], None, *arguments[5:])  # without the class's id
        return found
