"""Checks for state that no observation shows. A search on copies would see it, which no policy can.

The evidence is a pair of episodes that take the same actions and look the same up to time `t`, get the same
random numbers from there on, and still diverge. Time 0 is the reset, and time n is the nth step. The `_vary`
methods each try one way to make such a pair, and return a description of the divergence or None.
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
from distrl.envs.results import checked_reset, transposed_steps
from distrl.mcts.restoring.copy_check import ChooseAction, SpareEnv
from distrl.mcts.restoring.generators import INVERT_OUTPUT, WORDS, scripted, state_bytes

_MIN_EPISODES, _ENOUGH_CALLS = 4, 1000  # the check ends once it has had both; a call is a reset or a step
_MAX_EPISODES, _MAX_CALLS, _MAX_SECONDS = 16, 12_000, 10.0
_FIRST_SEEDS, _SEEDS = 64, 4  # how many are tried at one time step, hoping for two equal observations
_NOISY_STARTS, _NOISY_PAIRS, _NOISY_FINDINGS = 300, 16, 4  # see `_vary_noise`


class _Tolerance(NamedTuple):
    """Relative to each number's magnitude. A gap between the two bounds may be a grown rounding error."""

    same: float  # the largest gap that counts as no difference
    different: float  # the smallest gap that counts as evidence
    steps: int  # how long a pair of episodes is compared


_EQUAL = _Tolerance(1e-6, 1e-4, 1000)
_ROUNDED = _Tolerance(1e-6, 1e-2, 1000)  # the states may differ in digits that float32 drops
_NEAR = _Tolerance(2e-3, 5e-2, 8)

Words = dict[int, Array]  # the Mersenne Twister words to script each generator with, by its index
WordId = tuple[int, int]  # the index of a generator, and of one of its words


class _Randomness(NamedTuple):
    """The random numbers that one reset or step gets."""

    seed: int
    words: Words | None = None  # if given, reset gets no seed, since that would replace its generator
    build: int | None = None  # if given, the environment is constructed again with this seed


class _Observed(NamedTuple):
    numbers: Array  # the observation, the mask, the reward and whether it is the end
    obs: Arrays
    mask: Array | None

    @property
    def is_end(self) -> bool:
        return bool(self.numbers[-1])


class _SampledEpisode(NamedTuple):
    seed: int
    actions: list[Any]
    checksums: list[int]  # of each observation
    random_steps: list[int]  # the steps that drew a random number


def require_no_hidden_state(
    name: str, spare: SpareEnv, reader: StepReader, choose: ChooseAction, seed: int
) -> None:
    if evidence := _HiddenStateCheck(spare, reader, choose, seed).run():
        raise InputError(
            f"env '{name}' has state that its observations do not show: {evidence}. Search would see that "
            "state, and reach returns that no policy can. Show it in the observation, or draw it from "
            "self.np_random in the step that uses it, or use algorithm=ppo."
        )


class _HiddenStateCheck:
    def __init__(self, spare: SpareEnv, reader: StepReader, choose: ChooseAction, seed: int) -> None:
        self._spare, self._reader, self._choose = spare, reader, choose
        self._rng, self._deadline = np.random.default_rng(seed), time.monotonic() + _MAX_SECONDS
        self._calls, self._magnitudes = 0, np.zeros(1)

    def run(self) -> str | None:
        is_built_at_random = self._spare.renew()
        visits = Counter[int]()
        for count in range(_MAX_EPISODES):
            if count >= _MIN_EPISODES and self._calls > _ENOUGH_CALLS:
                break
            episode = self._play()
            random_steps = self._rng.permutation(episode.random_steps).tolist()
            visits.update(times := [0, *sorted(random_steps, key=visits.__getitem__)[:1]])
            findings = itertools.chain(
                (self._vary_seed(episode, t, _SEEDS if count or t else _FIRST_SEEDS) for t in times),
                (self._vary_draws(episode, t, visits[t] % 2 == 1) for t in times),
                (self._vary_construction(episode) for _ in range(is_built_at_random)),
            )
            for evidence in findings:
                if evidence or (count and self._is_over_budget()):
                    return evidence
        return None

    def _vary_seed(self, episode: _SampledEpisode, t: int, count: int) -> str | None:
        """Tries `count` seeds at time `t`. This finds a pair only where observations repeat exactly."""
        by_observation: dict[bytes, _Randomness] = {}
        for randomness in (_Randomness(self._new_seed()) for _ in range(count)):
            if self._is_over_budget() and len(by_observation) > 1:
                break
            if seen := self._replay_until(episode, t, randomness):
                other = by_observation.setdefault(seen.numbers.tobytes(), randomness)
                if other is not randomness:
                    return self._divergence(episode, t, other, randomness, _EQUAL)
        return None

    def _vary_construction(self, episode: _SampledEpisode) -> str | None:
        """Constructs the environment with two seeds, in case its constructor draws the hidden state."""
        first, second = (_Randomness(episode.seed, build=self._new_seed()) for _ in range(2))
        return self._divergence(episode, 0, first, second, _EQUAL)

    def _vary_draws(self, episode: _SampledEpisode, t: int, inverts: bool) -> str | None:
        """Changes one draw at a time to find those that the observation ignores, then changes them all."""
        seed, indices = self._new_seed(), range(len(self._spare.generators()))
        words = {index: self._new_words() for index in indices}
        # An inverted output is sure to flip a coin, but keeps its distance from the middle, so try both.
        others = {index: words[index] ^ INVERT_OUTPUT if inverts else self._new_words() for index in indices}
        used: dict[int, int] = {}
        if not (seen := self._replay_until(episode, t, _Randomness(seed, words), used)):
            return None
        first = _Randomness(seed, {index: words[index] for index, count in used.items() if count})
        word_ids = [(index, n) for index, count in used.items() for n in range(count)]
        unobserved: list[WordId] = []
        effects: dict[WordId, Array] = {}  # for each word, the observed numbers that it changes
        tried = self._rng.permutation(len(word_ids))[: WORDS // (t + 1) + 1]
        for word_id in (word_ids[one] for one in tried):
            second = _with_words(first, [word_id], others)
            if self._is_over_budget() or not (other := self._replay_until(episode, t, second)):
                break
            effects[word_id] = np.flatnonzero(self._gaps(other, seen) > _EQUAL.same)
            if np.array_equal(other.numbers, seen.numbers):
                unobserved.append(word_id)
        # A float is made of two words, and the second holds its last digits.
        sure = [(index, n) for index, n in unobserved if not n or not len(effects.get((index, n - 1), [0]))]
        for changed, tolerance in ((sure, _EQUAL), (sorted({*unobserved} - {*sure}), _ROUNDED)):
            second = _with_words(first, changed, others)
            if changed and (evidence := self._divergence(episode, t, first, second, tolerance)):
                return evidence
        by_number: dict[int, list[WordId]] = {}  # the words that change only one number, by that number
        for word_id, numbers in effects.items():
            if len(numbers) == 1:
                by_number.setdefault(int(numbers[0]), []).append(word_id)
        number, word_ids = max(by_number.items(), key=lambda item: len(item[1]), default=(0, []))
        if t or len(word_ids) < 2 or float(seen.numbers[number]).is_integer():
            return None
        return self._vary_noise(episode, first, word_ids + unobserved, number)

    def _vary_noise(
        self, episode: _SampledEpisode, first: _Randomness, word_ids: list[WordId], number: int
    ) -> str | None:
        """Several draws affect one number, so noise may hide state. Compares the starts that lie closest."""
        starts, values = list[_Randomness](), []
        while len(starts) < _NOISY_STARTS and not self._is_over_budget():
            others = {index: self._new_words() for index in first.words or ()}
            starts.append(_with_words(first, word_ids, others))
            values.append(float(self._start(starts[-1]).numbers[number]))
        if len(starts) < _NOISY_STARTS:
            return None
        order, ranked = np.argsort(values), np.sort(values)
        gaps = np.diff(ranked) / np.maximum(np.abs(ranked[1:]), np.finfo(np.float32).tiny)
        pairs = ((starts[order[one]], starts[order[one + 1]]) for one in gaps.argsort()[:_NOISY_PAIRS])
        # A single pair may lie on the two sides of a threshold.
        findings = [evidence for pair in pairs if (evidence := self._divergence(episode, 0, *pair, _NEAR))]
        return findings[0] if len(findings) >= _NOISY_FINDINGS else None

    def _divergence(
        self, episode: _SampledEpisode, t: int, first: _Randomness, second: _Randomness, tolerance: _Tolerance
    ) -> str | None:
        """Gives time `t` the `first` and then the `second` randomness, and compares what follows."""
        seed, actions = self._new_seed(), list[Any]()
        if not (seen := self._replay_until(episode, t, first)):
            return None
        self._spare.seed(seed)
        followed = [seen]
        while not followed[-1].is_end and len(actions) < tolerance.steps:
            actions.append(self._choose(followed[-1].obs, followed[-1].mask))
            followed.append(self._step(actions[-1]))
        other = self._replay_until(episode, t, second)
        if not other or self._gaps(other, seen).max() > tolerance.same:
            return None
        self._spare.seed(seed)
        for step, (action, seen) in enumerate(zip(actions, followed[1:], strict=True), t + 1):
            gaps = self._gaps(self._step(action), seen)
            if gaps.max() > tolerance.different:
                what = "end" if gaps[-1] else "reward" if gaps[-2] > tolerance.different else "observation"
                return (
                    f"two episodes looked alike until after {f'step {t}' if t else 'the reset'}, and with "
                    f"the same actions and random numbers from there on, had another {what} at step {step}"
                )
            if gaps.max() > tolerance.same:
                break
        return None

    def _play(self) -> _SampledEpisode:
        """Plays an episode, and notes which of its steps draw random numbers."""
        episode = _SampledEpisode(self._new_seed(), [], [], [])
        seen = self._start(_Randomness(episode.seed))
        before = state_bytes(generators := self._spare.seed(episode.seed + 1))
        while not seen.is_end and len(episode.actions) < _EQUAL.steps and not self._is_over_budget():
            episode.checksums.append(hash(seen.numbers.tobytes()))
            episode.actions.append(self._choose(seen.obs, seen.mask))
            seen = self._step(episode.actions[-1])
            if (now := state_bytes(generators)) != before and not seen.is_end:
                episode.random_steps.append(len(episode.actions))
            before = now
        return episode

    def _replay_until(
        self, episode: _SampledEpisode, t: int, randomness: _Randomness, used: dict[int, int] | None = None
    ) -> _Observed | None:
        """Replays `episode` up to time `t`, which gets `randomness`. None if the episode does not repeat."""
        if not t:
            return self._start(randomness, used)
        seen = self._start(_Randomness(episode.seed))
        self._spare.seed(episode.seed + 1)
        for step in range(t):
            if hash(seen.numbers.tobytes()) != episode.checksums[step]:
                return None
            with self._using(randomness, used) if step + 1 == t else contextlib.nullcontext():
                seen = self._step(episode.actions[step])
        return seen

    def _start(self, randomness: _Randomness, used: dict[int, int] | None = None) -> _Observed:
        if randomness.build is not None:
            self._spare.renew(randomness.build)
        with self._using(randomness, used):
            start = self._spare.env.reset(seed=randomness.seed if randomness.words is None else None)
        return self._observe(*checked_reset(start), 0.0, False)

    def _step(self, action: Any) -> _Observed:
        (observation,), (reward,), ended, cut, (info,) = transposed_steps([self._spare.env.step(action)])
        return self._observe(observation, info, reward, bool(ended[0] or cut[0]))

    def _using(
        self, randomness: _Randomness, used: dict[int, int] | None
    ) -> contextlib.AbstractContextManager[None]:
        return scripted(self._spare.seed(randomness.seed), randomness.words or {}, used)

    def _observe(self, observation: Any, info: Any, reward: float, is_end: bool) -> _Observed:
        heartbeat.beat()
        self._calls += 1
        outcome = np.array([reward, is_end], np.float32)
        if is_end:  # no action depends on the last observation, so it is left out
            seen = _Observed(np.append(np.zeros(len(self._magnitudes) - 2, np.float32), outcome), {}, None)
        else:
            obs = self._reader.observations.listed([observation])
            mask = self._reader.listed_masks([self._spare.env], [observation], [info])
            parts = [one.ravel() for one in (*obs.values(), *([] if mask is None else [mask]))]
            seen = _Observed(np.concatenate([*parts, outcome]), obs, mask)
        self._magnitudes = np.fmax(self._magnitudes, np.abs(seen.numbers))
        return seen

    def _gaps(self, one: _Observed, other: _Observed) -> Array:
        gaps = np.abs(one.numbers.astype(float) - other.numbers)
        return np.asarray(np.divide(gaps, self._magnitudes, out=np.zeros(len(gaps)), where=gaps > 0))

    def _is_over_budget(self) -> bool:
        return self._calls > _MAX_CALLS or time.monotonic() > self._deadline

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _new_words(self) -> Array:
        return self._rng.integers(2**32, size=WORDS, dtype=np.uint32)


def _with_words(randomness: _Randomness, word_ids: list[WordId], others: Words) -> _Randomness:
    words = {index: one.copy() for index, one in (randomness.words or {}).items()}
    for index, n in word_ids:
        words[index][n] = others[index][n]
    return randomness._replace(words=words)
