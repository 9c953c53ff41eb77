"""Finds, reseeds, saves and scripts the random generators that an environment may draw from.

A search must reseed them, because an exact copy would reveal the real environment's future draws. They are
those of Python, NumPy and torch. The modules `random` and `np.random` count as generators too.
"""

import contextlib
import functools
import gc
import pickle
import random
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from distrl.core.specs import Array

ATOMS = frozenset(  # the types that `copy.deepcopy` returns as they are
    {type(None), bool, int, float, complex, str, bytes, range, type, FunctionType, ModuleType}
    | {kind for kind in np.sctypeDict.values() if kind is not np.void}
)
_LEAF_TYPES = ATOMS - {FunctionType}  # a function may close over a generator
_MAX_ITEMS = 4096  # a larger container is assumed to hold only data

WORDS = 624  # in a Mersenne Twister's state; each makes one output of 32 bits
INVERT_OUTPUT = 0x12DD9BB3  # XOR of a word with this inverts each bit of its output
# torch's state as 64-bit numbers: the seed, the outputs left beside a flag, the position, the words.
_TORCH_LEFT, _TORCH_POSITION, _TORCH_WORDS = 1, 2, slice(3, 3 + WORDS)


def generators_in(root: Any, skipped: Collection[int] = ()) -> list[Any]:
    """Every generator that can be reached from `root`, but not through a class, a module or `skipped` ids."""
    found, seen, waiting, kinds = [], set(skipped), [root], _generator_types()
    while waiting:
        if id(one := waiting.pop()) in seen or isinstance(one, type):
            continue
        seen.add(id(one))
        if isinstance(one, kinds):
            found.append(one)
        else:
            waiting += [part for part in _referents(one) if type(part) not in _LEAF_TYPES]
    return _with_state(found)


def global_generators(classes: Iterable[type]) -> list[Any]:
    """The defaults of Python, NumPy and torch, and the generators of these classes and of their modules."""
    torch = sys.modules.get("torch")
    defaults = [random, np.random, *([torch.default_generator] if torch else [])]
    return defaults + list({id(one): one for kind in classes for one in _class_generators(kind)}.values())


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState | random.Random | ModuleType):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


@contextlib.contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    """On exit, puts the generators back in the state that they had on entry."""
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(_set_state, generator, _get_state(generator))
        yield


def state_bytes(generators: Iterable[Any]) -> bytes:
    """A value that changes whenever one of the generators is drawn from."""
    return b"".join(pickle.dumps(_get_state(one)) for one in generators)


@contextlib.contextmanager
def scripted(
    generators: Sequence[Any], words: Mapping[int, Array], used: dict[int, int] | None = None
) -> Iterator[None]:
    """Makes each generator's nth output depend only on its nth word, so that one draw can be changed alone.

    Both dicts are keyed by the generator's index. On exit, `used` holds how many words each has consumed.
    """
    chosen = {index: one for index, one in enumerate(generators) if index in words and _can_be_scripted(one)}
    with contextlib.ExitStack() as stack:
        for index, one in chosen.items():
            if isinstance(one, np.random.Generator):  # swap in a Mersenne Twister, keeping the same object
                stack.callback(np.random.Generator.__init__, one, one.bit_generator)
                np.random.Generator.__init__(one, np.random.MT19937(0))
            _set_words(one, words[index])
        yield
        if used is not None:
            for index, one in chosen.items():
                current, position = _get_words(one)
                used[index] = position if np.array_equal(current, words[index]) else WORDS


def _generator_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (np.random.Generator, np.random.RandomState, random.Random, *([torch.Generator] if torch else []))


def _with_state(generators: Iterable[Any]) -> list[Any]:
    return [one for one in generators if not isinstance(one, random.SystemRandom)]


def _referents(one: Any) -> Iterable[Any]:
    if isinstance(one, FunctionType):
        return one.__closure__, one.__defaults__
    if isinstance(one, np.ndarray):
        return one.flat if one.dtype == object and one.size <= _MAX_ITEMS else ()
    if isinstance(one, dict | list | tuple | set) and len(one) > _MAX_ITEMS:
        return ()
    return gc.get_referents(one)


@functools.cache
def _class_generators(kind: type) -> list[Any]:
    scopes = [scope for base in kind.__mro__ for scope in (base, sys.modules.get(base.__module__)) if scope]
    values = [value for scope in scopes for value in list(vars(scope).values())]
    return _with_state(one for one in values if isinstance(one, _generator_types()))


def _get_state(generator: Any) -> Any:
    """A dict for NumPy, a tuple for Python, and an array of bytes for torch."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState) or generator is np.random:
        return generator.get_state(legacy=False)
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state().numpy()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state if isinstance(state, dict) else sys.modules["torch"].from_numpy(state))


def _can_be_scripted(generator: Any) -> bool:
    if isinstance(generator, np.random.RandomState) or generator is np.random:
        return bool(_get_state(generator)["bit_generator"] == "MT19937")
    return str(getattr(generator, "device", "cpu")) == "cpu"


def _get_words(generator: Any) -> tuple[Any, int]:
    """A Mersenne Twister's words, and its position among them."""
    state = _get_state(generator)
    if isinstance(state, dict):
        return state["state"]["key"], state["state"]["pos"]
    if isinstance(state, tuple):
        return state[1][:-1], state[1][-1]
    fields = state.view(np.uint64)
    return fields[_TORCH_WORDS], int(fields[_TORCH_POSITION])


def _set_words(generator: Any, words: Array) -> None:
    state = _get_state(generator)
    if isinstance(state, dict):
        state = {"bit_generator": "MT19937", "state": {"key": words.tolist(), "pos": 0}}
    elif isinstance(state, tuple):
        state = random.Random.VERSION, (*words.tolist(), 0), None
    else:
        fields = state.view(np.uint64)
        fields[_TORCH_LEFT], fields[_TORCH_POSITION], fields[_TORCH_WORDS] = 1 << 32 | WORDS, 0, words
    _set_state(generator, state)
