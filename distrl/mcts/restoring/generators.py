"""The random generators that an environment may draw from. A copy of one would foretell the real draws."""

import contextlib
import functools
import gc
import random
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type, FunctionType, ModuleType}
    | {kind for kind in np.sctypeDict.values() if kind is not np.void}
)
_LEAVES = ATOMS - {FunctionType}  # a function is not copied, but may close over a generator
_MOST_PARTS = 4096  # a larger container is taken to hold data


def generators_in(root: Any, skipped: Collection[int] = ()) -> list[Any]:
    """All that can be reached from it, but not through the `skipped` ids, a class or a module."""
    found, seen, waiting, kinds = [], set(skipped), [root], _kinds()
    while waiting:
        if id(one := waiting.pop()) in seen or isinstance(one, type):
            continue
        seen.add(id(one))
        if isinstance(one, kinds):
            found.append(one)
        else:
            waiting += [part for part in _parts(one) if type(part) not in _LEAVES]
    return found


def common_generators(kinds: Iterable[type]) -> list[Any]:
    """Those that all instances of these classes share: Python's, NumPy's, torch's, and their modules'."""
    torch = sys.modules.get("torch")
    common = [random, np.random, *([torch.default_generator] if torch else [])]
    return common + list({id(one): one for kind in kinds for one in _beside(kind)}.values())


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random | ModuleType):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


@contextlib.contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for one in generators:
            if isinstance(one, np.random.Generator):
                stack.callback(setattr, one.bit_generator, "state", one.bit_generator.state)
            elif hasattr(one, "get_state"):
                stack.callback(one.set_state, one.get_state())
            elif not isinstance(one, random.SystemRandom):
                stack.callback(one.setstate, one.getstate())
        yield


def _kinds() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (np.random.Generator, np.random.RandomState, random.Random, *([torch.Generator] if torch else []))


def _parts(one: Any) -> Iterable[Any]:
    if isinstance(one, FunctionType):
        return one.__closure__, one.__defaults__
    if isinstance(one, np.ndarray):
        return one.flat if one.dtype == object and one.size <= _MOST_PARTS else ()
    if isinstance(one, dict | list | tuple | set) and len(one) > _MOST_PARTS:
        return ()
    return gc.get_referents(one)


@functools.cache
def _beside(kind: type) -> list[Any]:
    places = [place for base in kind.__mro__ for place in (base, sys.modules.get(base.__module__)) if place]
    return [one for place in places for one in list(vars(place).values()) if isinstance(one, _kinds())]
