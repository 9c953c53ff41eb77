"""Generators that give chosen numbers, so that one draw can be changed while the others stay."""

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.core.specs import Array

WORDS = 624  # of a Mersenne Twister's state, each of which makes one output of 32 bits
OPPOSITE = 0x12DD9BB3  # XOR of a word with this inverts each bit of its output
# torch's state as 64-bit numbers: the seed, the outputs left beside a flag, the position, the words.
_TORCH_LEFT, _TORCH_POSITION, _TORCH_WORDS = 1, 2, slice(3, 3 + WORDS)


def positions(generators: Iterable[Any]) -> list[bytes]:
    """Each changes whenever its generator is drawn from."""
    return [pickle.dumps(_state(one)) for one in generators if not isinstance(one, random.SystemRandom)]


@contextlib.contextmanager
def scripted(
    generators: Sequence[Any], words: Mapping[int, Array], used: dict[int, int] | None = None
) -> Iterator[None]:
    """Meanwhile the nth output of each generator follows from the nth of its `words` alone.

    Both dicts are by a generator's index. `used` gets how many words each one gave.
    """
    chosen = {at: one for at, one in enumerate(generators) if at in words and _can_be_scripted(one)}
    with contextlib.ExitStack() as stack:
        for at, one in chosen.items():
            if isinstance(one, np.random.Generator):  # in place, for all that refer to it
                stack.callback(np.random.Generator.__init__, one, one.bit_generator)
                np.random.Generator.__init__(one, np.random.MT19937(0))
            _set_words(one, words[at])
        yield
        for at, one in chosen.items() if used is not None else ():
            now, place = _words(one)
            used[at] = place if np.array_equal(now, words[at]) else WORDS  # type: ignore[index]


def _can_be_scripted(one: Any) -> bool:
    if isinstance(one, np.random.RandomState) or one is np.random:
        return bool(one.get_state(legacy=False)["bit_generator"] == "MT19937")
    return not isinstance(one, random.SystemRandom) and str(getattr(one, "device", "cpu")) == "cpu"


def _set_words(one: Any, words: Array) -> None:
    if isinstance(one, np.random.Generator):
        one.bit_generator.state = {"bit_generator": "MT19937", "state": {"key": words.tolist(), "pos": 0}}
    elif isinstance(one, np.random.RandomState) or one is np.random:
        one.set_state(("MT19937", words.tolist(), 0, 0, 0.0))
    elif hasattr(one, "setstate"):
        one.setstate((random.Random.VERSION, (*words.tolist(), 0), None))
    else:
        state = one.get_state()
        fields = state.numpy().view(np.uint64)
        fields[_TORCH_LEFT], fields[_TORCH_POSITION], fields[_TORCH_WORDS] = 1 << 32 | WORDS, 0, words
        one.set_state(state)


def _words(one: Any) -> tuple[Any, int]:
    """A Mersenne Twister's words, and its position among them."""
    state = _state(one)
    if isinstance(state, dict):
        return state["state"]["key"], state["state"]["pos"]
    if isinstance(state, tuple):
        return state[1][:-1], state[1][-1]
    fields = state.view(np.uint64)
    return fields[_TORCH_WORDS], int(fields[_TORCH_POSITION])


def _state(one: Any) -> Any:
    if isinstance(one, np.random.Generator):
        return one.bit_generator.state
    if isinstance(one, np.random.RandomState) or one is np.random:
        return one.get_state(legacy=False)
    return one.getstate() if hasattr(one, "getstate") else one.get_state().numpy()
