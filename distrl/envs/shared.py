"""A worker's environments, which read their actions from shared arrays and write their steps there."""

from typing import Any

import numpy as np

from distrl.core.specs import MASK, Arrays, take
from distrl.envs.agents import AgentBatch
from distrl.envs.info import InfoSums
from distrl.envs.masks import require_no_mask
from distrl.envs.reader import StepReader
from distrl.envs.results import checked_start, transposed_steps, unbatched

_NUMBERS, _FLAGS = (float, int, np.float64, np.float32), (bool, np.bool_)


class SharedSingles:
    """Does what a `LoopBatch` does, one row at a time.

    A worker often has one environment and wakes with cold caches, where each call of NumPy takes longer than
    many a step. So usual values are written as they are, and the actor checks them for its whole batch.
    """

    def __init__(self, singles: list[Any], reader: StepReader, shared: Arrays, actions: Any) -> None:
        self._singles = singles
        self._reader, self._shared, self._action_names = reader, shared, actions
        self._finals = {name: shared[f"final_{name}"] for name in reader.columns}
        self._outcomes = [shared[name].data for name in ("reward", "terminated", "truncated")]
        self.info = InfoSums()
        shared["valid"][:] = True

    def reset(self, first_seed: int) -> None:
        for row, env in enumerate(self._singles):
            observation, info = checked_start(env.reset(seed=first_seed + row))
            self._show(row, observation, info)

    def step(self) -> None:
        read, (rewards, terminations, truncations) = self._reader, self._outcomes
        for row, action in enumerate(unbatched(_copied(self._action_names, self._shared))):
            env = self._singles[row]
            observation, reward, terminated, truncated, info = _checked_step(env.step(action))
            rewards[row], terminations[row], truncations[row] = reward, terminated, truncated
            if info:
                self.info.add_each([info])
                if read.refuses_late_mask:
                    require_no_mask([info])
            if read.signal_keys:
                for name, (value,) in read.listed_signals([info]).items():
                    self._shared[name][row] = value
            if terminated or truncated:
                before = take(self._shared, slice(row, row + 1))
                last = read.observations.after_step([observation], np.array([terminated]), before)
                for name, finals in self._finals.items():
                    finals[row] = last[name][0]
                observation, info = checked_start(env.reset(seed=None))
            self._show(row, observation, info)
            if read.rounding.is_on:
                read.rounding.add([observation], int(terminated or truncated))

    def close(self) -> None:
        for env in self._singles:
            env.close()

    def _show(self, row: int, observation: Any, info: Any) -> None:
        self._reader.observations.write(observation, self._shared, row)
        if (masks := self._reader.listed_masks([self._singles[row]], [observation], [info])) is not None:
            self._shared[MASK][row] = masks[0]


class SharedAgents:
    """An `AgentBatch`."""

    def __init__(self, singles: list[Any], reader: StepReader, shared: Arrays, actions: Any) -> None:
        self._batch, self._shared, self._action_names = AgentBatch(singles, reader), shared, actions
        self._info = InfoSums()

    @property
    def info(self) -> InfoSums:
        self._batch.drain_info(self._info)
        return self._info

    def reset(self, first_seed: int) -> None:
        start = self._batch.reset(first_seed)
        self._write(start.obs | {MASK: start.mask})

    def step(self) -> None:
        self._batch.send(_copied(self._action_names, self._shared))
        step = self._batch.receive()
        self._write(step.obs | step.outcome() | {MASK: step.mask})
        for name, last in (step.final_obs or {}).items():
            self._shared[f"final_{name}"][step.terminated | step.truncated] = last

    def close(self) -> None:
        self._batch.close()

    def _write(self, columns: dict[str, Any]) -> None:
        for name, values in columns.items():
            if values is not None:
                self._shared[name][...] = values


def _checked_step(result: Any) -> tuple[Any, ...]:
    """With one number as the reward, and as each flag."""
    if type(result) is tuple and len(result) == 5:
        _, reward, terminated, truncated, _ = result
        if type(reward) in _NUMBERS and type(terminated) in _FLAGS and type(truncated) in _FLAGS:
            return result
    return tuple(column[0] for column in transposed_steps([result]))


def _copied(names: Any, shared: Arrays) -> Any:
    """The actions, nested like their `names`. An environment may keep its action."""
    if isinstance(names, str):
        return shared[names].copy()
    if isinstance(names, dict):
        return {key: _copied(one, shared) for key, one in names.items()}
    return tuple(_copied(one, shared) for one in names)
