"""Finds out whether copies of an environment go on as it does, and leave it alone."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.envs.reader import Reader
from distrl.envs.restoring.generators import common_generators, preserved, reseed
from distrl.envs.restoring.simulator import fingerprints
from distrl.envs.restoring.snapshots import Snapshot, Snapshots, layers, own_generators, restoring_layer
from distrl.envs.results import checked_start, transposed_steps
from distrl.envs.source import EnvSource

log = logging.getLogger(__name__)

_MOST_STEPS, _MOST_SECONDS = 200, 0.25  # of the episode that is played, ten times in all
_PARTS = ("observation", "reward", "end")
_SEED = 1  # not the twin's, so that what a reset draws must come from the state


class _Step(NamedTuple):
    action: Any
    outcome: tuple[int, float, bool]  # the observation's checksum, the reward, and whether it is the end


class _Unrestorable(Exception):
    pass


def require_restorable(source: EnvSource, reader: Reader, choose: Callable[[Array | None], Any]) -> None:
    """`choose` gives a random action, as the environment takes it, under a mask [1, action]."""
    with closing(Snapshots(source.single)) as snapshots, closing(_Trial(source, snapshots, reader)) as trial:
        try:
            with preserved(trial.common):
                is_checked = trial.run(choose)
        except _Unrestorable as reason:
            if restoring_layer(trial.env) is None:
                fix = "Give it the methods get_state() and set_state(state), which search then uses instead"
                how = "by a deep copy"
            else:
                fix = "The state must hold all that step() reads, also what reset() drew"
                how = "by get_state and set_state"
            raise InputError(f"env '{source.name}' cannot be restored {how}: {reason}. {fix}.") from None
    if not is_checked:
        log.warning(
            "The same seed and actions give '%s' other episodes, so its copies could not be checked against "
            "it. Let it draw from self.np_random.",
            source.name,
        )


class _Trial:
    """Before each step, all generators get its number as their seed, so that random steps repeat too."""

    def __init__(self, source: EnvSource, snapshots: Snapshots, reader: Reader) -> None:
        self._source, self._snapshots, self._reader = source, snapshots, reader
        self.env = source.single()
        self.common = common_generators(type(layer) for layer in layers(self.env))

    def close(self) -> None:
        self.env.close()

    def run(self, choose: Callable[[Array | None], Any]) -> bool:
        """False if the environment does not even repeat itself."""
        episode = self._play(choose)
        self._renew()
        repeats = all(self._repeats(self.env, at, step) for at, step in enumerate(episode))
        self._renew()
        for at, step in enumerate(episode if repeats else episode[:1]):
            if at in (0, 1, len(episode) // 2):
                self._try_copies(episode, at, repeats)
            if not self._repeats(self.env, at, step) and repeats:
                raise _Unrestorable("stepping a copy changed the environment itself")
        return repeats

    def _play(self, choose: Callable[[Array | None], Any]) -> list[_Step]:
        episode: list[_Step] = []
        (observation, info), deadline = self._reset(), time.monotonic() + _MOST_SECONDS
        while len(episode) < 4 or (len(episode) < _MOST_STEPS and time.monotonic() < deadline):
            action = choose(self._reader.listed_masks([self.env], [observation], [info]))
            step, (observation, info) = self._step(self.env, len(episode), action)
            episode.append(step)
            if step.outcome[2]:
                break
        return episode

    def _try_copies(self, episode: list[_Step], first: int, repeats: bool) -> None:
        snapshots, real = self._snapshots, {id(one) for one in own_generators(self.env)}
        try:
            copied, constants = snapshots.take(self.env)
            start = snapshots.keep_first(copied, constants)
            if real.difference(map(id, self.common)) & set(map(id, snapshots.generators(copied, constants))):
                raise _Unrestorable("a copy shares its random generator")
            # The second time, the twin holds whatever the first left behind.
            for _ in range(2):
                self._follow(start, episode if repeats else episode[:1], first, repeats)
        except _Unrestorable:
            raise
        except Exception as error:
            raise _Unrestorable(f"that raised {type(error).__name__} ({error})") from None

    def _follow(self, snapshot: Snapshot, episode: list[_Step], first: int, repeats: bool) -> None:
        for at, step in enumerate(episode[first:], first):
            copied = self._snapshots.restore(snapshot)
            found, _ = self._step(copied, at, step.action)
            if found.outcome != step.outcome and repeats:
                what = next(
                    name for name, a, b in zip(_PARTS, found.outcome, step.outcome, strict=True) if a != b
                )
                raise _Unrestorable(f"a copy made after {first} steps had another {what} at step {at + 1}")
            snapshot = self._snapshots.keep(copied, snapshot)

    def _renew(self) -> None:
        """A new instance, since some carry things over from one episode to the next."""
        self.env.close()
        self.env = self._source.single()
        self._reset()

    def _reset(self) -> tuple[Any, Any]:
        self._seed(self.env, _SEED)
        return checked_start(self.env.reset(seed=_SEED))

    def _step(self, env: Any, at: int, action: Any) -> tuple[_Step, tuple[Any, Any]]:
        self._seed(env, at)
        observations, reward, terminated, truncated, infos = transposed_steps([env.step(action)])
        checksum = int(fingerprints(self._reader.observations.listed(observations), None)[0])
        outcome = checksum, float(np.nan_to_num(reward[0])), bool(terminated[0] or truncated[0])
        return _Step(action, outcome), (observations[0], infos[0])

    def _repeats(self, env: Any, at: int, step: _Step) -> bool:
        return self._step(env, at, step.action)[0].outcome == step.outcome

    def _seed(self, env: Any, seed: int) -> None:
        for generator in own_generators(env) + self.common:
            reseed(generator, seed)
