"""The `Simulator` for a Gymnasium environment, which restores a snapshot for each simulated step."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distrl.core.search import NO_NODE, SimulatedStep
from distrl.core.specs import Array, Arrays
from distrl.envs.masks import find_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import StepError, transposed_steps, unbatched
from distrl.mcts.restoring.generators import global_generators, preserved, reseed
from distrl.mcts.restoring.snapshots import Memo, Snapshots, layers, own_generators

# To detect randomness, a step is simulated twice: always at first, and later in one call out of 64.
_INITIAL_REPEATED_STEPS, _REPEAT_EVERY = 256, 64


class RestoringSimulator:
    """Keeps one snapshot for each node of the search. A time limit ends an episode like a termination."""

    def __init__(self, snapshots: Snapshots, reader: StepReader, rng: np.random.Generator) -> None:
        self.is_random = False
        self._snapshots, self._reader, self._rng = snapshots, reader, rng
        self._steps = self._rounds = 0
        self._globals: list[Any] = []  # the generators that all instances share

    def reserve(self, nodes: int) -> None:
        self._saved: list[Any] = [None] * nodes
        self._checksums = np.zeros(nodes, np.int64)

    @contextlib.contextmanager
    def begin(self, envs: Sequence[Any], node_ids: Array) -> Iterator[Array]:
        self._globals = global_generators(type(layer) for layer in layers(envs[0]))
        # A copy may share a generator with the real environment, such as one in a function's closure.
        real = [generator for env in envs for generator in own_generators(env)]
        with preserved(self._globals + real), self._snapshots.preserving(envs[0]):
            for env, node_id in zip(envs, node_ids.tolist(), strict=True):
                copied, constants = self._snapshots.copy_real(env)
                self._reseed(copied, constants)  # first, since `get_state` may include the generators
                self._saved[node_id] = self._snapshots.save_root(copied, constants)
            yield np.ones(len(envs))

    def step(self, sources: Array, actions: Any, targets: Array) -> SimulatedStep:
        moves = list(zip(sources.tolist(), unbatched(actions), targets.tolist(), strict=True))
        result = self._simulate(moves, self.is_random)
        self._steps, self._rounds = self._steps + len(moves), self._rounds + 1
        repeats = self._steps <= _INITIAL_REPEATED_STEPS or self._rounds % _REPEAT_EVERY == 1
        if repeats and not self.is_random:
            first = self._checksums[targets], result.reward, result.side
            result = self._simulate(moves, is_random=True)
            second = self._checksums[targets], result.reward, result.side
            self.is_random = not all(map(np.array_equal, first, second))
        return result

    def predicted(self, node_ids: Array, obs: Arrays, mask: Array | None) -> Array:
        differs = (self._checksums[node_ids] != checksums(obs, mask)) & (node_ids != NO_NODE)
        self.is_random |= bool(differs.any())
        return np.full(len(node_ids), not self.is_random)

    def observation(self, env: Any) -> Any:
        """The current observation of a real environment, or None if there is no way to get it."""
        with preserved(global_generators(type(layer) for layer in layers(env))):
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
        self._checksums[[target for _, _, target in moves]] = checksums(obs, mask)
        return SimulatedStep(obs, mask, reward, goes_on.astype(float))

    def _step_one(self, source: int, action: Any, target: int, is_random: bool) -> tuple[Any, Any]:
        """What `step` returned, and the mask as the environment gives it."""
        snapshots, snapshot, mask = self._snapshots, self._saved[source], None
        env = snapshots.restore(snapshot)
        if snapshots.scratch is not None and is_random:  # `set_state` may have rewound them
            self._reseed(env, snapshot.constants)
        result = env.step(action)
        if self._reader.masks and len(result) == 5 and not (result[2] or result[3]):
            mask = find_mask(self._reader.mask_source, env, result[0], result[4])
        self._saved[target] = snapshots.save(env, snapshot)
        # The scratch environment's next step may overwrite the arrays that this one returned.
        return (result, mask) if snapshots.scratch is None else (_copy_arrays(result), _copy_arrays(mask))

    def _reseed(self, copied: Any, constants: Memo) -> None:
        generators = self._snapshots.generators(copied, constants) + self._globals
        for generator, seed in zip(generators, self._rng.integers(2**32, size=len(generators)), strict=True):
            reseed(generator, int(seed))


def checksums(obs: Arrays, mask: Array | None) -> Array:
    """A checksum [row] of each observation and its mask."""
    columns = [*obs.values(), *([] if mask is None else [mask])]
    rows = np.hstack([one.reshape(len(one), -1).view(np.uint8) for one in columns])
    return np.array([zlib.crc32(row) for row in rows])


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: _copy_arrays(one) for key, one in value.items()}
    return tuple(map(_copy_arrays, value)) if isinstance(value, tuple | list) else value
