"""An environment's callable that no other process can import, such as one from a script or a notebook.

It is pickled, but as the user's own code on its way down a pipe to their own child process. The pickle is
never stored, and never crosses a socket.
"""

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from distrl.core.errors import InputError

MAIN = "__main__:"  # how such a callable's name starts


@dataclass(frozen=True)
class Recipe:
    name: str  # the config's `env`
    make: Callable[..., Any]
    pickled: bytes = b""  # the callable, and the `EnvSpec`s of the ids that it names
    fingerprint: str = ""  # tells it from others of the same name

    @staticmethod
    def received(name: str, pickled: bytes) -> "Recipe":
        """Unpickled at its first use, where an actor can report a failure to its learner."""
        return Recipe(name, _Pickled(pickled), pickled)


class _Pickled:
    def __init__(self, pickled: bytes) -> None:
        self._load = functools.cache(lambda: _unpickled(pickled))

    def __call__(self, **arguments: Any) -> Any:
        return self._load()(**arguments)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._load())


_in_use: ContextVar[Recipe | None] = ContextVar("recipe", default=None)


@contextlib.contextmanager
def using(recipe: Recipe | None) -> Iterator[None]:
    """Meanwhile, its name stands for it. Names such as `<lambda>` repeat, so none is kept for longer."""
    token = _in_use.set(recipe)
    try:
        yield
    finally:
        _in_use.reset(token)


def find_recipe(name: str) -> Recipe | None:
    """None for the name of anything else."""
    if not name.startswith(MAIN):
        return None
    if (recipe := _in_use.get()) and recipe.name == name:
        return recipe
    raise InputError(
        f"env '{name}' is part of a script or notebook, and another process cannot import '__main__'. There, "
        "pass the callable itself to distrl.train, which also resumes. For anything else, put it in a module "
        "that starts no run, such as my_env.py, and name it: --env my_env:make for `distrl eval` and `distrl "
        "play`, env=my_env:make for `distrl train` and for a learner that `distrl actor` is to join."
    )


def _unpickled(pickled: bytes) -> Any:
    make, specs = pickle.loads(pickled)
    for spec in specs:
        gym.registry.setdefault(spec.id, spec)
    return make
