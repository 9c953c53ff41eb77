"""Finds out whether copies of an environment go on as it does, and leave it alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from distrl.core import heartbeat
from distrl.core.errors import DistrlError, InputError
from distrl.envs.reader import StepReader
from distrl.envs.results import checked_start, transposed_steps
from distrl.mcts.restoring.simulator import fingerprints
from distrl.mcts.restoring.snapshots import Snapshot, Snapshots, own_generators, restoring_layer
from distrl.mcts.restoring.steering import Choose, Steered

_MOST_STEPS, _MOST_SECONDS = 200, 0.25  # of an episode, which is played about five times in all
_FEW_STEPS = 6
_MOST_EPISODES, _ENOUGH_STEPS = 8, 16  # a copy that lacks what reset drew may be right in one by chance
_PARTS = ("observation", "reward", "end")


class _Step(NamedTuple):
    action: Any
    outcome: tuple[int, float, bool]  # the observation's checksum, the reward, and whether it is the end


class _Unrestorable(Exception):
    pass


def require_restorable(
    name: str, steered: Steered, snapshots: Snapshots, reader: StepReader, choose: Choose
) -> None:
    steps, deadline = 0, time.monotonic() + 10 * _MOST_SECONDS
    # The seed 0 is the twin's, and what a reset draws must come from the state.
    for seed in range(1, 1 + _MOST_EPISODES):
        trial = _RestoreCheck(steered, snapshots, reader, seed)
        episode = trial.play(choose)
        if not trial.repeats(episode):
            raise InputError(
                f"The same seed and actions give env '{name}' other episodes, so the copies that search "
                "needs cannot be checked against it. Let it draw all random numbers from self.np_random, in "
                "reset() and step(), or use algorithm=ppo."
            )
        with refusing(name, steered.env):
            trial.try_copies(episode)
        if (steps := steps + len(episode)) >= _ENOUGH_STEPS or time.monotonic() > deadline:
            break


@contextmanager
def refusing(name: str, env: Any) -> Iterator[None]:
    """Whatever goes wrong within is a reason why `env` cannot be restored."""
    if restoring_layer(env) is None:
        fix = "Give it the methods get_state() and set_state(state), which search then uses instead"
        how = "by a deep copy"
    else:
        fix = "The state must hold all that step() reads, also what reset() drew"
        how = "by get_state and set_state"
    try:
        yield
    except DistrlError:
        raise
    except Exception as error:
        reason = (
            error if isinstance(error, _Unrestorable) else f"that raised {type(error).__name__} ({error})"
        )
        raise InputError(f"env '{name}' cannot be restored {how}: {reason}. {fix}.") from None


class _RestoreCheck:
    """Before each step, all generators get a seed from its number, so that random steps repeat too."""

    def __init__(self, steered: Steered, snapshots: Snapshots, reader: StepReader, seed: int) -> None:
        self._steered, self._snapshots, self._reader, self._seed = steered, snapshots, reader, seed

    def play(self, choose: Choose) -> list[_Step]:
        episode: list[_Step] = []
        (observation, info), env = self._renew(), self._steered.env
        deadline = time.monotonic() + _MOST_SECONDS
        while len(episode) < 4 or (len(episode) < _MOST_STEPS and time.monotonic() < deadline):
            obs = self._reader.observations.listed([observation])
            action = choose(obs, self._reader.listed_masks([env], [observation], [info]))
            step, (observation, info) = self._step(env, len(episode), action)
            episode.append(step)
            if step.outcome[2]:
                break
        return episode

    def repeats(self, episode: list[_Step]) -> bool:
        self._renew()
        return all(self._repeats(at, step) for at, step in enumerate(episode))

    def try_copies(self, episode: list[_Step]) -> None:
        self._renew()
        for at, step in enumerate(episode):
            if at in (0, len(episode) // 2):
                self._try_copy(episode, at)
            if at < 2:  # the twin now holds whatever the end left behind
                self._try_copy(episode[:_FEW_STEPS], at)
            if not self._repeats(at, step):
                raise _Unrestorable("stepping a copy changed the environment itself")

    def _try_copy(self, episode: list[_Step], first: int) -> None:
        snapshots, env = self._snapshots, self._steered.env
        real = {id(one) for one in own_generators(env)}.difference(map(id, self._steered.common))
        with snapshots.guarding(env):
            copied, constants = snapshots.take(env)
            start = snapshots.keep_first(copied, constants)
            if snapshots.make and real & set(map(id, snapshots.generators(copied, constants))):
                raise _Unrestorable("a copy shares its random generator")
            self._follow(start, episode, first)

    def _follow(self, snapshot: Snapshot, episode: list[_Step], first: int) -> None:
        for at, step in enumerate(episode[first:], first):
            copied = self._snapshots.restore(snapshot)
            found, _ = self._step(copied, at, step.action)
            if found.outcome != step.outcome:
                what = next(
                    name for name, a, b in zip(_PARTS, found.outcome, step.outcome, strict=True) if a != b
                )
                raise _Unrestorable(f"a copy made after {first} steps had another {what} at step {at + 1}")
            snapshot = self._snapshots.keep(copied, snapshot)

    def _renew(self) -> tuple[Any, Any]:
        self._steered.renew()
        self._steered.seed(self._seed)
        return checked_start(self._steered.env.reset(seed=self._seed))

    def _step(self, env: Any, at: int, action: Any) -> tuple[_Step, tuple[Any, Any]]:
        heartbeat.beat()
        self._steered.seed(self._seed * _MOST_STEPS + at, env)
        observations, reward, terminated, truncated, infos = transposed_steps([env.step(action)])
        checksum = int(fingerprints(self._reader.observations.after_step(observations, terminated), None)[0])
        outcome = checksum, float(np.nan_to_num(reward[0])), bool(terminated[0] or truncated[0])
        return _Step(action, outcome), (observations[0], infos[0])

    def _repeats(self, at: int, step: _Step) -> bool:
        return self._step(self._steered.env, at, step.action)[0].outcome == step.outcome
