"""The `Simulator` of a Gymnasium environment."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distrl.core.search import NOWHERE, SimulatedStep
from distrl.core.specs import Array, Arrays
from distrl.envs.masks import find_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import StepError, transposed_steps, unbatched
from distrl.mcts.restoring.generators import common_generators, preserved, reseed
from distrl.mcts.restoring.snapshots import Memo, Snapshots, layers, own_generators

# Randomness shows when a step is simulated twice: in all of the first steps, then in some of the rounds.
_FIRST_REPEATED_STEPS, _REPEAT_EVERY = 256, 64


class RestoringSimulator:
    """An episode ends at its time limit too."""

    def __init__(self, snapshots: Snapshots, reader: StepReader, rng: np.random.Generator) -> None:
        self.is_random = False
        self._snapshots, self._reader, self._rng = snapshots, reader, rng
        self._steps = self._rounds = 0
        self._common: list[Any] = []

    def reserve(self, places: int) -> None:
        self._kept: list[Any] = [None] * places
        self._prints = np.zeros(places, np.int64)

    @contextlib.contextmanager
    def begin(self, envs: Sequence[Any], places: Array) -> Iterator[Array]:
        self._common = common_generators(type(layer) for layer in layers(envs[0]))
        # A copy may share a generator with the real environment, such as one in a function's closure.
        real = [generator for env in envs for generator in own_generators(env)]
        with preserved(self._common + real), self._snapshots.guarding(envs[0]):
            for env, place in zip(envs, places.tolist(), strict=True):
                copied, constants = self._snapshots.take(env)
                self._reseed(copied, constants)  # before it is kept, since a state may hold its generators'
                self._kept[place] = self._snapshots.keep_first(copied, constants)
            yield np.ones(len(envs))

    def step(self, sources: Array, actions: Any, targets: Array) -> SimulatedStep:
        moves = list(zip(sources.tolist(), unbatched(actions), targets.tolist(), strict=True))
        reached = self._simulate(moves, self.is_random)
        self._steps, self._rounds = self._steps + len(moves), self._rounds + 1
        if not self.is_random and (self._steps <= _FIRST_REPEATED_STEPS or self._rounds % _REPEAT_EVERY == 1):
            first, prints = reached, self._prints[targets]
            reached = self._simulate(moves, is_random=True)
            pairs = (
                (prints, self._prints[targets]),
                (first.reward, reached.reward),
                (first.side, reached.side),
            )
            self.is_random = not all(np.array_equal(*pair) for pair in pairs)
        return reached

    def foresaw(self, places: Array, obs: Arrays, mask: Array | None) -> Array:
        self.is_random |= bool(
            ((self._prints[places] != fingerprints(obs, mask)) & (places != NOWHERE)).any()
        )
        return np.full(len(places), not self.is_random)

    def observation(self, env: Any) -> Any:
        """The real environment's present one, or None if there is no way to ask for it."""
        with preserved(common_generators(type(layer) for layer in layers(env))):
            found = self._snapshots.observation(env)
        try:
            self._reader.observations.listed([found])
        except (StepError, TypeError):  # `set_state` need not return one
            return None
        return found

    def close(self) -> None:
        self._snapshots.close()

    def _simulate(self, moves: list[tuple[int, Any, int]], is_random: bool) -> SimulatedStep:
        results, masks = zip(*(self._step_one(*move, is_random) for move in moves), strict=True)
        observations, reward, terminated, truncated, _ = transposed_steps(results)
        if not np.isfinite(reward).all():
            raise StepError("a reward is NaN or infinite")
        obs = self._reader.observations.after_step(observations, terminated)
        goes_on, mask = ~(terminated | truncated), None
        if reader := self._reader.masks:
            mask = np.ones((len(moves), reader.size), bool)
            mask[goes_on] = reader.listed(list(itertools.compress(masks, goes_on)))
        self._prints[[target for _, _, target in moves]] = fingerprints(obs, mask)
        return SimulatedStep(obs, mask, reward, goes_on.astype(float))

    def _step_one(self, source: int, action: Any, target: int, is_random: bool) -> tuple[Any, Any]:
        """What `step` returned, and the mask as the environment gives it."""
        snapshots, snapshot, mask = self._snapshots, self._kept[source], None
        env = snapshots.restore(snapshot)
        if snapshots.twin is not None and is_random:  # the state may have brought its generators' back
            self._reseed(env, snapshot.constants)
        result = env.step(action)
        if self._reader.masks and len(result) == 5 and not (result[2] or result[3]):
            mask = find_mask(self._reader.mask_source, env, result[0], result[4])
        self._kept[target] = snapshots.keep(env, snapshot)
        # The twin's next step may overwrite the arrays that this one returned.
        return (result, mask) if snapshots.twin is None else (detached(result), detached(mask))

    def _reseed(self, copied: Any, constants: Memo) -> None:
        generators = self._snapshots.generators(copied, constants) + self._common
        for generator, seed in zip(generators, self._rng.integers(2**32, size=len(generators)), strict=True):
            reseed(generator, int(seed))


def fingerprints(obs: Arrays, mask: Array | None) -> Array:
    """[row] a checksum of each observation and its mask."""
    columns = [*obs.values(), *([] if mask is None else [mask])]
    rows = np.hstack([one.reshape(len(one), -1).view(np.uint8) for one in columns])
    return np.array([zlib.crc32(row) for row in rows])


def detached(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: detached(one) for key, one in value.items()}
    return tuple(map(detached, value)) if isinstance(value, tuple | list) else value
