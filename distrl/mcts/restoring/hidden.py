"""Looks for state that no observation has shown, which a search on copies would see.

The proof is a pair of episodes that take the same actions and look alike up to some moment, get the same
random numbers after it, and still part. The moment 0 is the reset, and the moment n is the nth step. To get
such a pair where observations never repeat, one random number at a time is changed.
"""

import contextlib
import itertools
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from distrl.core import heartbeat
from distrl.core.errors import InputError
from distrl.core.specs import Array, Arrays
from distrl.envs.reader import StepReader
from distrl.envs.results import checked_start, transposed_steps
from distrl.mcts.restoring.scripting import OPPOSITE, WORDS, positions, scripted
from distrl.mcts.restoring.steering import Choose, Steered

# It stops after the most episodes, or after the least and enough calls of the environment.
_LEAST_EPISODES, _MOST_EPISODES, _ENOUGH_CALLS, _MOST_CALLS, _MOST_SECONDS = 4, 16, 1000, 12_000, 10.0
_FIRST_SEEDS, _SEEDS = 64, 4  # tried at a moment, of which two may happen to look alike
_NOISY_STARTS, _NOISY_PAIRS, _NOISY_PROOFS = 300, 16, 4


class _Likeness(NamedTuple):
    """As shares of each number's size. A gap between the two has grown from rounding, and proves nothing."""

    alike: float
    apart: float
    steps: int  # for which a pair is followed


_EQUAL = _Likeness(1e-6, 1e-4, 1000)
_ROUNDED = _Likeness(1e-6, 1e-2, 1000)  # the states may differ in digits that float32 drops
_NEAR = _Likeness(2e-3, 5e-2, 8)

Words = dict[int, Array]  # by a generator's index, the words that it gives
Place = tuple[int, int]  # of a word: its generator's index, and its own


class _Draws(NamedTuple):
    """One way for a moment to go."""

    seed: int
    words: Words | None = None  # with them, a reset gets no seed, which would replace its generator
    build: int | None = None  # the seed with which the environment is made anew


class _Seen(NamedTuple):
    numbers: Array  # the observation, the mask, the reward and whether it is the end
    obs: Arrays
    mask: Array | None

    @property
    def is_end(self) -> bool:
        return bool(self.numbers[-1])


class _Episode(NamedTuple):
    seed: int
    actions: list[Any]
    checksums: list[int]  # for each moment
    drawing: list[int]  # the steps that drew a random number


def require_nothing_hidden(
    name: str, steered: Steered, reader: StepReader, choose: Choose, seed: int
) -> None:
    if proof := _HiddenStateCheck(steered, reader, choose, seed).run():
        raise InputError(
            f"env '{name}' has state that its observations do not show: {proof}. Search would see that "
            "state, and reach returns that no policy can. Show it in the observation, or draw it from "
            "self.np_random in the step that uses it, or use algorithm=ppo."
        )


class _HiddenStateCheck:
    def __init__(self, steered: Steered, reader: StepReader, choose: Choose, seed: int) -> None:
        self._steered, self._reader, self._choose = steered, reader, choose
        self._rng, self._deadline = np.random.default_rng(seed), time.monotonic() + _MOST_SECONDS
        self._calls, self._size = 0, np.zeros(1)

    def run(self) -> str | None:
        is_built_at_random = self._steered.renew()
        visits = Counter[int]()
        for count in range(_MOST_EPISODES):
            if count >= _LEAST_EPISODES and self._calls > _ENOUGH_CALLS:
                break
            episode = self._play()
            drawing = self._rng.permutation(episode.drawing).tolist()
            visits.update(moments := [0, *sorted(drawing, key=visits.__getitem__)[:1]])
            proofs = itertools.chain(
                (self._by_seeds(episode, at, _SEEDS if count or at else _FIRST_SEEDS) for at in moments),
                (self._by_words(episode, at, visits[at] % 2 == 1) for at in moments),
                (self._by_building(episode) for _ in range(is_built_at_random)),
            )
            for proof in proofs:
                if proof or (count and self._is_spent()):
                    return proof
        return None

    def _by_seeds(self, episode: _Episode, at: int, count: int) -> str | None:
        """Needs no hold on the generators, but finds a pair only where observations repeat."""
        met: dict[bytes, _Draws] = {}
        for draws in (_Draws(self._new_seed()) for _ in range(count)):
            if self._is_spent() and len(met) > 1:
                break
            seen = self._reach(episode, at, draws)
            if seen and (other := met.setdefault(seen.numbers.tobytes(), draws)) is not draws:
                return self._parting(episode, at, other, draws, _EQUAL)
        return None

    def _by_building(self, episode: _Episode) -> str | None:
        first, second = (_Draws(episode.seed, build=self._new_seed()) for _ in range(2))
        return self._parting(episode, 0, first, second, _EQUAL)

    def _by_words(self, episode: _Episode, at: int, inverts: bool) -> str | None:
        """Finds the words of which the observation shows nothing, and changes them all."""
        seed, indices = self._new_seed(), range(len(self._steered.generators()))
        words = {index: self._new_words() for index in indices}
        # The opposite number is sure to turn a coin, but would leave a distance from the middle as it is.
        others = {index: one ^ OPPOSITE if inverts else self._new_words() for index, one in words.items()}
        used: dict[int, int] = {}
        if not (seen := self._reach(episode, at, _Draws(seed, words), used)):
            return None
        first = _Draws(seed, {index: words[index] for index, count in used.items() if count})
        places = [(index, place) for index, count in used.items() for place in range(count)]
        silent: list[Place] = []
        shown: dict[Place, Array] = {}  # the numbers that each word moves
        for place in (places[one] for one in self._rng.permutation(len(places))[: WORDS // (at + 1) + 1]):
            if self._is_spent() or not (other := self._reach(episode, at, _changed(first, [place], others))):
                break
            shown[place] = np.flatnonzero(self._gaps(other, seen) > _EQUAL.alike)
            if np.array_equal(other.numbers, seen.numbers):
                silent.append(place)
        # A float is made of two words, and the second holds its last digits.
        sure = [(index, n) for index, n in silent if not n or not len(shown.get((index, n - 1), [0]))]
        for changed, likeness in ((sure, _EQUAL), (sorted({*silent} - {*sure}), _ROUNDED)):
            second = _changed(first, changed, others)
            if changed and (proof := self._parting(episode, at, first, second, likeness)):
                return proof
        moving: dict[int, list[Place]] = {}  # by the one number that they move
        for place, numbers in shown.items():
            if len(numbers) == 1:
                moving.setdefault(int(numbers[0]), []).append(place)
        number, places = max(moving.items(), key=lambda item: len(item[1]), default=(0, []))
        if at or len(places) < 2 or float(seen.numbers[number]).is_integer():
            return None
        return self._by_noise(episode, first, places + silent, number)

    def _by_noise(self, episode: _Episode, first: _Draws, places: list[Place], number: int) -> str | None:
        """Several draws add up in one number, so noise may cover a secret. Some starts are then close."""
        starts, values = list[_Draws](), []
        while len(starts) < _NOISY_STARTS and not self._is_spent():
            starts.append(_changed(first, places, {index: self._new_words() for index in first.words or ()}))
            values.append(float(self._start(starts[-1]).numbers[number]))
        if len(starts) < _NOISY_STARTS:
            return None
        order, ranked = np.argsort(values), np.sort(values)
        gaps = np.diff(ranked) / np.maximum(np.abs(ranked[1:]), np.finfo(np.float32).tiny)
        pairs = ((starts[order[one]], starts[order[one + 1]]) for one in gaps.argsort()[:_NOISY_PAIRS])
        # A single pair may lie on the two sides of a threshold.
        proofs = [proof for pair in pairs if (proof := self._parting(episode, 0, *pair, _NEAR))]
        return proofs[0] if len(proofs) >= _NOISY_PROOFS else None

    def _parting(
        self, episode: _Episode, at: int, first: _Draws, second: _Draws, likeness: _Likeness
    ) -> str | None:
        """How the two episodes part, if they do."""
        seed, actions = self._new_seed(), list[Any]()
        if not (seen := self._reach(episode, at, first)):
            return None
        self._steered.seed(seed)
        followed = [seen]
        while not followed[-1].is_end and len(actions) < likeness.steps:
            actions.append(self._choose(followed[-1].obs, followed[-1].mask))
            followed.append(self._step(actions[-1]))
        if not (other := self._reach(episode, at, second)) or self._gaps(other, seen).max() > likeness.alike:
            return None
        self._steered.seed(seed)
        for step, (action, seen) in enumerate(zip(actions, followed[1:], strict=True), at + 1):
            gaps = self._gaps(self._step(action), seen)
            if gaps.max() > likeness.apart:
                what = "end" if gaps[-1] else "reward" if gaps[-2] > likeness.apart else "observation"
                return (
                    f"two episodes looked alike until after {f'step {at}' if at else 'the reset'}, and with "
                    f"the same actions and random numbers from there on, had another {what} at step {step}"
                )
            if gaps.max() > likeness.alike:
                break
        return None

    def _play(self) -> _Episode:
        episode = _Episode(self._new_seed(), [], [], [])
        seen = self._start(_Draws(episode.seed))
        before = positions(generators := self._steered.seed(episode.seed + 1))
        while not seen.is_end and len(episode.actions) < _EQUAL.steps and not self._is_spent():
            episode.checksums.append(hash(seen.numbers.tobytes()))
            episode.actions.append(self._choose(seen.obs, seen.mask))
            seen = self._step(episode.actions[-1])
            if (now := positions(generators)) != before and not seen.is_end:
                episode.drawing.append(len(episode.actions))
            before = now
        return episode

    def _reach(
        self, episode: _Episode, at: int, draws: _Draws, used: dict[int, int] | None = None
    ) -> _Seen | None:
        """None if the episode does not repeat until then. `used` gets how many words each generator gave."""
        if not at:
            return self._start(draws, used)
        seen = self._start(_Draws(episode.seed))
        self._steered.seed(episode.seed + 1)
        for moment in range(at):
            if hash(seen.numbers.tobytes()) != episode.checksums[moment]:
                return None
            with self._drawing(draws, used) if moment + 1 == at else contextlib.nullcontext():
                seen = self._step(episode.actions[moment])
        return seen

    def _start(self, draws: _Draws, used: dict[int, int] | None = None) -> _Seen:
        if draws.build is not None:
            self._steered.renew(draws.build)
        with self._drawing(draws, used):
            start = self._steered.env.reset(seed=draws.seed if draws.words is None else None)
        return self._seen(*checked_start(start), 0.0, False)

    def _step(self, action: Any) -> _Seen:
        (observation,), (reward,), ended, cut, (info,) = transposed_steps([self._steered.env.step(action)])
        return self._seen(observation, info, reward, bool(ended[0] or cut[0]))

    def _drawing(self, draws: _Draws, used: dict[int, int] | None) -> contextlib.AbstractContextManager[None]:
        return scripted(self._steered.seed(draws.seed), draws.words or {}, used)

    def _seen(self, observation: Any, info: Any, reward: float, is_end: bool) -> _Seen:
        heartbeat.beat()
        self._calls += 1
        outcome = np.array([reward, is_end], np.float32)
        if is_end:  # nothing is chosen by the last observation
            seen = _Seen(np.append(np.zeros(len(self._size) - 2, np.float32), outcome), {}, None)
        else:
            obs = self._reader.observations.listed([observation])
            mask = self._reader.listed_masks([self._steered.env], [observation], [info])
            shown = [one.ravel() for one in (*obs.values(), *([] if mask is None else [mask]))]
            seen = _Seen(np.concatenate([*shown, outcome]), obs, mask)
        self._size = np.fmax(self._size, np.abs(seen.numbers))
        return seen

    def _gaps(self, one: _Seen, other: _Seen) -> Array:
        gaps = np.abs(one.numbers.astype(float) - other.numbers)
        return np.asarray(np.divide(gaps, self._size, out=np.zeros(len(gaps)), where=gaps > 0))

    def _is_spent(self) -> bool:
        return self._calls > _MOST_CALLS or time.monotonic() > self._deadline

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _new_words(self) -> Array:
        return self._rng.integers(2**32, size=WORDS, dtype=np.uint32)


def _changed(draws: _Draws, places: list[Place], others: Words) -> _Draws:
    words = {index: one.copy() for index, one in (draws.words or {}).items()}
    for index, place in places:
        words[index][place] = others[index][place]
    return draws._replace(words=words)
