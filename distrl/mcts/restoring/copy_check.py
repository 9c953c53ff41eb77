"""Checks that a copy of an environment behaves like the original, and that stepping it has no side effect."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from distrl.core import heartbeat
from distrl.core.errors import DistrlError, InputError
from distrl.core.specs import Array, Arrays
from distrl.envs.reader import StepReader
from distrl.envs.results import checked_reset, transposed_steps
from distrl.mcts.restoring.generators import generators_in, global_generators, preserved, reseed, state_bytes
from distrl.mcts.restoring.simulator import checksums
from distrl.mcts.restoring.snapshots import (
    Snapshot,
    Snapshots,
    constants_of,
    layers,
    own_generators,
    stateful_layer,
)

# Maps an observation [1, ...] and its mask [1, action] to an action for `env.step`.
ChooseAction = Callable[[Arrays, Array | None], Any]
_MAX_STEPS, _MAX_SECONDS = 200, 0.25  # of an episode, which is played about five times in all
_FEW_STEPS = 6
_MAX_EPISODES, _ENOUGH_STEPS = 8, 16  # in one short episode, a faulty copy may be right by chance
_OUTCOME_NAMES = ("observation", "reward", "end")


class SpareEnv:
    """An extra instance of an environment to run checks on, with control over all of its generators.

    `close` restores every generator that it shares with other instances.
    """

    def __init__(self, open_spare: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._open_spare, self._instance = open_spare, contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        with preserved(global_generators(())), open_spare() as env:
            self.global_generators = global_generators(type(layer) for layer in layers(env))
        self._undo.enter_context(preserved(self.global_generators))
        self._undo.callback(self._instance.close)
        self.env: Any = None

    def close(self) -> None:
        self._undo.close()

    def renew(self, seed: int = 0) -> bool:
        """Builds a new instance, as some keep state across episodes. True if that drew random numbers."""
        self._instance.close()
        _seed(self.global_generators, seed)
        before = state_bytes(self.global_generators)
        self.env = self._instance.enter_context(self._open_spare())
        # Gymnasium creates these generators on first use, which would be too late to seed them.
        made = [one.np_random for one in (self.env.unwrapped, *_spaces(self.env))]
        self._instance.enter_context(preserved(generators_in([made, _spaces(self.env)])))
        return before != state_bytes(self.global_generators)

    def generators(self, env: Any = None) -> list[Any]:
        """The generators that this instance, or its copy `env`, may draw from."""
        env = self.env if env is None else env
        found = generators_in([env, _spaces(env)], constants_of(layers(env))) + self.global_generators
        return list({id(one): one for one in found}.values())

    def seed(self, seed: int, env: Any = None) -> list[Any]:
        """Reseeds the generators of this instance, or of its copy `env`, and returns them."""
        _seed(generators := self.generators(env), seed)
        return generators


def _seed(generators: list[Any], seed: int) -> None:
    """All get the same seed, because a copy need not hold its generators in the same order."""
    for generator in generators:
        reseed(generator, seed)


def _spaces(env: Any) -> list[Any]:
    """Listed apart, because a space that is a class attribute cannot be reached from an instance."""
    return [space for layer in layers(env) for space in (layer.observation_space, layer.action_space)]


class _PlayedStep(NamedTuple):
    action: Any
    outcome: tuple[int, float, bool]  # the observation's checksum, the reward, and whether it is the end


class _Unrestorable(Exception):
    pass


def require_restorable(
    name: str, spare: SpareEnv, snapshots: Snapshots, reader: StepReader, choose: ChooseAction
) -> None:
    """Raises an `InputError` unless copies reproduce a few episodes of the spare environment."""
    steps, deadline = 0, time.monotonic() + 10 * _MAX_SECONDS
    # Seed 0 is left out: the scratch environment has it, which would hide a state that omits reset's draws.
    for seed in range(1, 1 + _MAX_EPISODES):
        check = _CopyCheck(spare, snapshots, reader, seed)
        episode = check.play(choose)
        if not check.repeats(episode):
            raise InputError(
                f"The same seed and actions give env '{name}' other episodes, so the copies that search "
                "needs cannot be checked against it. Let it draw all random numbers from self.np_random, in "
                "reset() and step(), or use algorithm=ppo."
            )
        with explaining_failure(name, spare.env):
            check.try_copies(episode)
        if (steps := steps + len(episode)) >= _ENOUGH_STEPS or time.monotonic() > deadline:
            break


@contextlib.contextmanager
def explaining_failure(name: str, env: Any) -> Iterator[None]:
    """Turns any exception into an `InputError` that says why `env` cannot be restored, and the fix."""
    if stateful_layer(env) is None:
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
        raised = f"that raised {type(error).__name__} ({error})"
        reason = error if isinstance(error, _Unrestorable) else raised
        raise InputError(f"env '{name}' cannot be restored {how}: {reason}. {fix}.") from None


class _CopyCheck:
    """Plays an episode and replays it on copies. Each step has its own seed, so random steps repeat too."""

    def __init__(self, spare: SpareEnv, snapshots: Snapshots, reader: StepReader, seed: int) -> None:
        self._spare, self._snapshots, self._reader, self._seed = spare, snapshots, reader, seed

    def play(self, choose: ChooseAction) -> list[_PlayedStep]:
        episode: list[_PlayedStep] = []
        (observation, info), env = self._renew(), self._spare.env
        deadline = time.monotonic() + _MAX_SECONDS
        while len(episode) < 4 or (len(episode) < _MAX_STEPS and time.monotonic() < deadline):
            obs = self._reader.observations.listed([observation])
            action = choose(obs, self._reader.listed_masks([env], [observation], [info]))
            step, (observation, info) = self._step(env, len(episode), action)
            episode.append(step)
            if step.outcome[2]:
                break
        return episode

    def repeats(self, episode: list[_PlayedStep]) -> bool:
        self._renew()
        return all(self._repeats(at, step) for at, step in enumerate(episode))

    def try_copies(self, episode: list[_PlayedStep]) -> None:
        self._renew()
        for at, step in enumerate(episode):
            if at in (0, len(episode) // 2):
                self._try_copy(episode, at)
            if at < 2:  # again, now that the scratch environment has been through an episode's end
                self._try_copy(episode[:_FEW_STEPS], at)
            if not self._repeats(at, step):
                raise _Unrestorable("stepping a copy changed the environment itself")

    def _try_copy(self, episode: list[_PlayedStep], first: int) -> None:
        snapshots, env = self._snapshots, self._spare.env
        real = {id(one) for one in own_generators(env)}.difference(map(id, self._spare.global_generators))
        with snapshots.preserving(env):
            copied, constants = snapshots.copy_real(env)
            start = snapshots.save_root(copied, constants)
            if snapshots.make and real & set(map(id, snapshots.generators(copied, constants))):
                raise _Unrestorable("a copy shares its random generator")
            self._follow(start, episode, first)

    def _follow(self, snapshot: Snapshot, episode: list[_PlayedStep], first: int) -> None:
        for at, step in enumerate(episode[first:], first):
            copied = self._snapshots.restore(snapshot)
            found, _ = self._step(copied, at, step.action)
            if found.outcome != step.outcome:
                what = _OUTCOME_NAMES[np.not_equal(found.outcome, step.outcome).argmax()]
                raise _Unrestorable(f"a copy made after {first} steps had another {what} at step {at + 1}")
            snapshot = self._snapshots.save(copied, snapshot)

    def _renew(self) -> tuple[Any, Any]:
        self._spare.renew()
        self._spare.seed(self._seed)
        return checked_reset(self._spare.env.reset(seed=self._seed))

    def _step(self, env: Any, at: int, action: Any) -> tuple[_PlayedStep, tuple[Any, Any]]:
        heartbeat.beat()
        self._spare.seed(self._seed * _MAX_STEPS + at, env)
        observations, reward, terminated, truncated, infos = transposed_steps([env.step(action)])
        checksum = int(checksums(self._reader.observations.after_step(observations, terminated), None)[0])
        outcome = checksum, float(np.nan_to_num(reward[0])), bool(terminated[0] or truncated[0])
        return _PlayedStep(action, outcome), (observations[0], infos[0])

    def _repeats(self, at: int, step: _PlayedStep) -> bool:
        return self._step(self._spare.env, at, step.action)[0].outcome == step.outcome
