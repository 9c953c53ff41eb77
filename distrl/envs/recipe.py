"""Hands an environment that no other process can import, as from a script or notebook, to child processes.

It is pickled, but only as the user's own code on its way down a pipe to their own child process. The pickle
is never stored, and never crosses a socket.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from distrl.core.errors import InputError

MAIN = "__main__:"  # how such a callable's name starts


@dataclass(frozen=True)
class PickledEnv:
    """A callable or a registration that a child process cannot import by name."""

    name: str  # the config's `env`
    make: Callable[..., Any] | EnvSpec | None = None  # None in a child process, which has only `pickled`
    pickled: bytes = b""  # `make`, and the `EnvSpec`s of the ids that it names
    fingerprint: str = ""  # tells it from others of the same name

    def content(self) -> Callable[..., Any] | EnvSpec:
        """Unpickles it on first use, when an actor can report a failure to its learner."""
        return self._unpickled if self.make is None else self.make

    @functools.cached_property
    def _unpickled(self) -> Callable[..., Any] | EnvSpec:
        loaded: tuple[Callable[..., Any] | EnvSpec, list[EnvSpec]] = pickle.loads(self.pickled)
        make, specs = loaded
        gym.registry.update({spec.id: spec for spec in specs})
        return make


_in_use: ContextVar[PickledEnv | None] = ContextVar("recipe", default=None)


@contextlib.contextmanager
def using(recipe: PickledEnv | None) -> Iterator[None]:
    """Within the block, its name resolves to it. Names such as `<lambda>` repeat, so none is kept."""
    token = _in_use.set(recipe)
    try:
        yield
    finally:
        _in_use.reset(token)


def find_recipe(name: str) -> PickledEnv | None:
    """Returns the environment behind a name that starts with `__main__:`, and None for other names."""
    if not name.startswith(MAIN):
        return None
    if (recipe := _in_use.get()) and recipe.name == name:
        return recipe
    own = name.removeprefix(MAIN)
    moved = f"my_env:{own if '-v' in own else 'make'}"  # an id is registered there too
    raise InputError(
        f"env '{name}' is part of a script or notebook, and another process cannot import '__main__'. There, "
        "pass it to distrl.train as before, which also resumes. For anything else, put it in a module that "
        f"starts no run, such as my_env.py, and name it: --env {moved} for `distrl eval` and `distrl play`, "
        f"env={moved} for `distrl train` and for a learner that `distrl actor` is to join."
    )
