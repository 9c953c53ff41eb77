"""Steps many environments as one batch, with exact episode borders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.core.specs import Array, Arrays, take
from distrl.envs.batched import BatchedSimulator, is_listed
from distrl.envs.calls import CallError, EnvCall
from distrl.envs.info import InfoSums, batched_success, has_log, logged_success, success_key, success_of
from distrl.envs.masks import require_no_mask
from distrl.envs.nested import device_of, map_leaves, to_device, to_numpy
from distrl.envs.reader import StepReader
from distrl.envs.results import batched_flags, checked_reset, transposed_steps, unbatched
from distrl.envs.simulators import NativeSimulator, VectorEnv

if TYPE_CHECKING:
    import torch

MAX_FIRST_SEED = 2**31 - 2**17  # the last environment's seed still fits the int32 that some simulators take


class BatchReset(NamedTuple):
    obs: Arrays  # [env, ...]
    mask: Array | None  # [env, action]


Info = dict[str, Any]
Restart = tuple[BatchReset, Arrays]  # with the last observation of each episode that ended


class BatchStep(NamedTuple):
    obs: Arrays  # [env, ...] what to act on next
    mask: Array | None  # [env, action]
    reward: Any  # [env]
    terminated: Any  # [env]
    truncated: Any  # [env]
    valid: Array | bool  # [env] false where this call only reset the environment, or no agent acted
    final_obs: Arrays | None  # [ended, ...] the last observation of each episode that ended
    signals: Arrays  # [env] further rewards
    is_restart: bool = False  # every episode was abandoned, and this call reset all the environments
    success: Array | None = None  # [env] as `success_of` gives it; it counts where an episode has ended

    def outcome(self) -> dict[str, Any]:
        """Returns the step's columns in a fragment."""
        flags = {"terminated": self.terminated, "truncated": self.truncated, "valid": self.valid}
        return {"reward": self.reward, **flags, **self.signals}


class EnvBatch(ABC):
    """The interface of every batch. A step is `send`, then `receive`; workers and threads run between."""

    info: InfoSums  # of every step
    final_info: InfoSums  # of the steps that ended an episode
    is_spread = False  # the first episodes after a reset or a restart are shortened

    @abstractmethod
    def reset(self, first_seed: int) -> BatchReset:
        """Start every environment, with the seeds `first_seed`, `first_seed + 1` and so on."""

    def send(self, actions: Any) -> None:
        self._actions = actions

    @abstractmethod
    def receive(self) -> BatchStep: ...

    @abstractmethod
    def call(self, call: EnvCall) -> None:
        """Makes the call on every environment, or raises a `CallError`. No step may be under way."""

    def drain_info(self, info: InfoSums, final_info: InfoSums) -> None:
        """Moves the sums since the last call to those that are given. No step may be under way."""
        info.merge(self.info.drain(), self.info.overflowed)
        final_info.merge(self.final_info.drain(), self.final_info.overflowed)

    @abstractmethod
    def close(self) -> None: ...

    def _read_final_infos(self, infos: Sequence[Any], rows: Any, envs: int) -> Array | None:
        """Adds the infos of the steps that ended an episode in `rows`, and returns `BatchStep.success`."""
        self.final_info.add_each(infos)
        if not any(map(success_key, filter(None, infos))):
            return None
        success = np.full(envs, UNKNOWN_SUCCESS, np.float32)
        success[rows] = [success_of(info) for info in infos]
        return success


class LoopBatch(EnvBatch):
    """Single environments, stepped in turn and reset in the step that ends their episode."""

    def __init__(self, singles: list[Any], reader: StepReader) -> None:
        self.singles = singles
        self._reader = reader
        self.info, self.final_info = InfoSums(), InfoSums()

    def reset(self, first_seed: int) -> BatchReset:
        starts = [checked_reset(env.reset(seed=first_seed + index)) for index, env in enumerate(self.singles)]
        observations, infos = zip(*starts, strict=True)
        reader = self._reader
        self._obs = reader.observations.listed(observations)
        return BatchReset(self._obs, reader.listed_masks(self.singles, observations, infos))

    def receive(self) -> BatchStep:
        reader, actions = self._reader, unbatched(self._actions)
        results = [env.step(action) for env, action in zip(self.singles, actions, strict=True)]
        observations, reward, terminated, truncated, infos = transposed_steps(results)
        self.info.add_each(infos)
        if reader.refuses_late_mask:
            require_no_mask(infos)
        self._obs = obs = reader.observations.after_step(observations, terminated, self._obs)
        signals, final_obs, success = reader.listed_signals(infos), None, None
        (ended,) = (terminated | truncated).nonzero()
        if len(ended):
            final_obs, observations, infos = take(obs, ended), list(observations), list(infos)
            success = self._read_final_infos([infos[index] for index in ended.tolist()], ended, len(infos))
            for index in ended.tolist():
                observations[index], infos[index] = checked_reset(self.singles[index].reset(seed=None))
            for name, first in reader.observations.listed([observations[index] for index in ended]).items():
                obs[name][ended] = first
        if reader.precision.is_on:
            reader.precision.add(observations, len(ended))
        mask = reader.listed_masks(self.singles, observations, infos)
        return BatchStep(obs, mask, reward, terminated, truncated, True, final_obs, signals, False, success)

    def call(self, call: EnvCall) -> None:
        for env in self.singles:
            call.apply(env)

    def close(self) -> None:
        for env in self.singles:
            env.close()


class VectorBatch(EnvBatch):
    """An environment's own vector form, in any of Gymnasium's three autoreset modes. It may use tensors."""

    def __init__(self, envs: VectorEnv, count: int, reader: StepReader) -> None:
        self._envs = envs
        self._reader = reader
        self._device: torch.device | None = None
        self._all = np.ones(count, bool)
        self._valid = self._all
        self._ended = 0  # episodes that have ended since the last call of `precision.add`
        mode = AutoresetMode(self._envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._restart = {
            AutoresetMode.NEXT_STEP: self._restart_next_step,
            AutoresetMode.SAME_STEP: self._restart_same_step,
            AutoresetMode.DISABLED: self._restart_manually,
        }[mode]
        self.info, self.final_info = InfoSums(), InfoSums()
        self.counted: Array | None = None  # [env] if set, only these environments' infos are summed
        self._is_whole = self._all  # false while an episode is one that was shortened

    def reset(self, first_seed: int) -> BatchReset:
        observations, info = self._envs.reset(seed=first_seed)
        self._device, self._valid = device_of(observations), self._all
        observations, info = self._read((observations, info))
        return self._observe(observations, info, self._all)

    def receive(self) -> BatchStep:
        observations, reward, terminated, truncated, info = self._read(self._results())
        valid, self._valid = self._valid, self._all
        terminated = batched_flags(terminated, len(valid), "terminated")
        truncated = batched_flags(truncated, len(valid), "truncated")
        done = terminated | truncated
        signals = self._reader.batched_signals(info, done)
        if info:
            if self._reader.refuses_late_mask:
                require_no_mask([info])
            # With same-step resets, the info of an ended episode's last step is under "final_info".
            counted = valid if self.counted is None else valid & self.counted
            if "final_info" in info:
                self.info.add_batched(info["final_info"], counted & done)
                counted = counted & ~done
            self.info.add_batched(self._by_env(info), counted)
        if not np.count_nonzero(done):
            start = self._observe(observations, info, self._all)
            return BatchStep(*start, reward, terminated, truncated, valid, None, signals)
        reward, terminated, truncated = np.array(reward), np.array(terminated), np.array(truncated)
        self._ended += int(np.count_nonzero(done))
        success = self._read_final_info(info, done) if info else None
        if self.is_spread:
            self._is_whole = self._is_whole | done
        start, final_obs = self._restart(observations, info, done, terminated)
        return BatchStep(*start, reward, terminated, truncated, valid, final_obs, signals, False, success)

    def call(self, call: EnvCall) -> None:
        call.apply(self._envs, " This is its vector form. To reach the single form, set vectorize=false.")

    def close(self) -> None:
        self._envs.close()
        del self._envs  # a simulator in C++ complains if it outlives the interpreter

    def _results(self) -> tuple[Any, ...]:
        return self._envs.step(to_device(self._actions, self._device))

    def _read(self, results: tuple[Any, ...]) -> Any:
        """Converts what `reset` or `step` has returned."""
        return results if self._device is None else to_numpy(results)

    def _read_final_info(self, info: Info, done: Array) -> Array | None:
        """Adds the infos of the steps that ended an episode, and returns `BatchStep.success`."""
        last, counted = self._by_env(info.get("final_info", info)), done & self._is_whole
        self.final_info.add_batched(last, counted if self.counted is None else counted & self.counted)
        return batched_success(last, len(done))

    def _by_env(self, info: Info) -> Info:
        """Returns the part of an info whose values may be each environment's."""
        return info

    def _observe(
        self, observations: Any, info: Info, acting: Array, terminated: Array | None = None
    ) -> BatchReset:
        """Reads the observations and masks. Rows that have `terminated` hold a last observation."""
        reader = self._reader
        if terminated is None:
            self._obs = reader.observations.batched(observations)
        else:
            self._obs = reader.observations.after_step(observations, terminated, self._obs, is_list=False)
        if reader.precision.is_on:
            reader.precision.add(observations, self._ended, rows=acting)
            self._ended = 0
        return BatchReset(self._obs, reader.batched_masks(observations, info, acting))

    def _restart_next_step(self, observations: Any, info: Info, done: Array, terminated: Array) -> Restart:
        self._valid = ~done
        start = self._observe(observations, info, self._valid, terminated)
        return start, take(start.obs, done)

    def _restart_same_step(self, observations: Any, info: Info, done: Array, terminated: Array) -> Restart:
        # If the last observation is lost, a time limit bootstraps from the one before it.
        final_obs = take(self._obs, done)
        given: Any = info.get("final_obs")
        if is_list := is_listed(given):
            given = [to_numpy(given[index]) for index in np.flatnonzero(done)]
        elif given is not None:
            given = map_leaves(lambda leaf: leaf[done], given)
        if given is not None:
            final_obs = self._reader.observations.after_step(given, terminated[done], final_obs, is_list)
        return self._observe(observations, info, self._all), final_obs

    def _restart_manually(self, observations: Any, info: Info, done: Array, terminated: Array) -> Restart:
        last = self._observe(observations, info, ~done, terminated)
        first = self._envs.reset(options={"reset_mask": to_device(done, self._device)})
        observations, info = self._read(first)
        obs, mask = self._observe(observations, info, done)
        # Each of the two masks allows everything where the other one counts.
        return BatchReset(obs, None if mask is None else mask & last.mask), take(last.obs, done)


class SharedBatch(VectorBatch):
    """A batched simulator, which an evaluation may borrow between two steps. Whoever opened it closes it."""

    _envs: BatchedSimulator

    def __init__(self, simulator: BatchedSimulator, reader: StepReader, spreads: bool) -> None:
        super().__init__(simulator, simulator.num_envs, reader)
        self._spreads = spreads

    def reset(self, first_seed: int) -> BatchReset:
        self._evaluations, self._seeds = self._envs.evaluations, np.random.default_rng([first_seed, 5])
        sums = self.info, self.final_info
        self.info = self.final_info = InfoSums()  # this reset's log is of episodes that were not played here
        start = super().reset(first_seed)
        self.info, self.final_info = sums
        self.is_spread = self._spreads and self._envs.spread_episodes(first_seed)
        self._is_whole = ~self._all if self.is_spread else self._all
        return start

    def receive(self) -> BatchStep:
        if self._evaluations == self._envs.evaluations:
            return super().receive()
        # A new seed, or training would go on in the same way after every evaluation.
        start, nothing = self.reset(int(self._seeds.integers(MAX_FIRST_SEED))), ~self._all
        zeros = np.zeros(len(nothing))
        signals = dict.fromkeys(self._reader.signal_keys, zeros)
        return BatchStep(*start, zeros, nothing, nothing, nothing, None, signals, is_restart=True)

    def call(self, call: EnvCall) -> None:
        call.apply(self._envs.simulator)

    def close(self) -> None:
        pass

    def _read(self, results: tuple[Any, ...]) -> Any:
        *_, info = converted = super()._read(results)
        if has_log(info):
            self.info.add_log(info["log"])
            self.final_info.add_log(logged_success(info["log"]))
        return converted

    def _by_env(self, info: Info) -> Info:
        return info | {"log": None} if has_log(info) else info


class SimulatorBatch(VectorBatch):
    """A vector environment that steps in the background, on its own threads."""

    _envs: NativeSimulator

    def send(self, actions: Any) -> None:
        self._envs.send(actions)

    def call(self, call: EnvCall) -> None:
        raise CallError(f"The simulators of EnvPool and Atari have no method '{call.method}' to call.")

    def _results(self) -> tuple[Any, ...]:
        return self._envs.recv()
