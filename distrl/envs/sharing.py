"""What the copies of an environment share in one process, and would not share in workers."""

import inspect
import operator
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_PLAIN_TYPES_FROM = ("builtins", "collections", "itertools")


def shared_variables(env: Any, make: Callable[..., Any] | None) -> list[tuple[str, str, int]]:
    """A short form of the plain variables around its class and its maker, to tell whether they change."""
    return [
        (name, reprlib.repr(value), operator.length_hint(value))
        for scope in _scopes(type(getattr(env, "unwrapped", env)), make)
        for name, value in scope.items()
        if not name.startswith("__") and type(value).__module__ in _PLAIN_TYPES_FROM
    ]


def _scopes(kind: type, make: Callable[..., Any] | None) -> Iterator[Mapping[str, Any]]:
    for base in kind.__mro__:
        yield vars(base)
        yield getattr(sys.modules.get(base.__module__), "__dict__", {})
    # Code from a notebook belongs to no module here.
    for function in filter(inspect.isfunction, (make, getattr(kind, "__init__", None))):
        yield function.__globals__
        yield inspect.getclosurevars(function).nonlocals
