"""The texts that an environment's code and data spell, among which are the keys of its infos."""

import gc
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_MOST_OBJECTS = 200_000
_FOREIGN = frozenset({*sys.stdlib_module_names, "numpy", "torch", "scipy", "pandas", "jax", "pygame"})


def is_spelt(key: str, words: Collection[str]) -> bool:
    """As one of the `words`, or as code would join it from them and numbers: `f"hit_{side}"`."""

    def is_joined(part: str) -> bool:
        ends = {0}
        for end in range(1, len(part) + 1):
            pieces = (part[start:end] for start in ends)
            if any(one.isdigit() or (one in words and (len(one) > 1 or not one.isalpha())) for one in pieces):
                ends.add(end)
        return len(part) in ends

    return key in words or all(part in words or is_joined(part) for part in key.split("."))


def words_in(env: Any) -> set[str]:
    """The texts that the environment holds, and those in its classes and in the code that these name."""
    words: set[str] = set()
    seen: dict[int, Any] = {}
    waiting = [env]
    for one in waiting:  # the nearest first
        if isinstance(one, str):
            words.add(one)
        elif id(one) not in seen and len(seen) < _MOST_OBJECTS and not isinstance(one, int | float):
            seen[id(one)] = one
            waiting += _parts(one)
    return words


def _parts(one: Any) -> list[Any]:
    if isinstance(one, ModuleType):
        return []
    if isinstance(one, type | FunctionType) and str(one.__module__).partition(".")[0] in _FOREIGN:
        return []
    if isinstance(one, type):
        return [*one.__bases__, *vars(one).values(), *vars(one).get("__annotations__", ())]
    if isinstance(one, FunctionType):
        codes = list(_codes(one.__code__))
        names = {name for code in codes for name in code.co_names}
        named = [one.__globals__[name] for name in names & one.__globals__.keys()]
        modules = [*filter(lambda it: isinstance(it, ModuleType), named), *map(sys.modules.get, names)]
        named += [vars(it)[name] for it in modules if _is_own(it) for name in names & vars(it).keys()]
        return [*(code.co_consts for code in codes), *named, one.__closure__, one.__defaults__]
    if isinstance(one, dict):
        return [*one, *one.values()]
    return [*gc.get_referents(one), type(one)]


def _is_own(module: ModuleType | None) -> bool:
    return module is not None and module.__name__.partition(".")[0] not in _FOREIGN


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
