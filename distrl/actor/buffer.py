"""The arrays that an actor writes steps into, and cuts fragments from."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.core.fragment import UNKNOWN_SUCCESS, FragmentSpec
from distrl.core.specs import Array, Arrays
from distrl.envs.results import StepError

_PARTIAL = -(2**62)  # the length that a shortened episode starts from, so that it stays below zero


class RolloutBuffer:
    """Arrays [row, slot, ...] for one fragment, and for the steps around it that views need.

    Rewards are float64 here, so that returns are summed in full precision.
    """

    def __init__(self, spec: FragmentSpec, is_spread: bool = False) -> None:
        """With `is_spread`, the first episodes are shortened, and get an `episode_length` of 0."""
        self._spec = spec
        self._before, self._rows = buffer_rows(spec)
        self.arrays: Arrays = {}
        self._kept: Arrays = {}  # the rows that the next fragment starts with
        self._finals: list[tuple[int, Arrays]] = []  # by row, the last observations of the episodes it ends
        self._restarts: list[int] = []  # the rows in which all episodes were abandoned
        self._first_length = _PARTIAL if is_spread else 0
        self._start_episodes()

    def begin(self, groups: Sequence[Arrays], empty: Callable[..., Array]) -> range:
        """Starts a fragment from the current observations of each group, and returns the rows to fill.

        Observations have one row more than the other columns, and `empty(shape, dtype)` makes their arrays.
        """
        spec, old = self._spec, self._kept
        kept = self._rows - spec.length
        obs = {} if old else {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
        # New arrays each time: the last fragment's may still be on their way out.
        self.arrays = {
            name: empty((self._rows + 1, spec.envs, *shape), np.dtype(dtype))
            for name, (shape, dtype) in spec.observations.items()
        }
        for name, (shape, dtype) in spec.columns.items():
            self.arrays[name] = np.empty(
                (self._rows, spec.envs, *shape), float if _is_reward(name) else dtype
            )
        for name, array in self.arrays.items():
            # Before the first step lie invalid rows, with observations that every connector can take.
            array[:kept] = old[name] if old else obs.get(name, 0)
        # Unlike the others, this column is written only where an environment says something.
        success = self.arrays["episode_success"] = np.full(
            (self._rows, spec.envs), UNKNOWN_SUCCESS, np.float32
        )
        if old:
            success[:kept] = old["episode_success"]
        self._finals = [
            (row - spec.length, last) for row, last in self._finals if row >= self._before + spec.length
        ]
        self._restarts = [row - spec.length for row in self._restarts if row >= self._before + spec.length]
        return range(kept if old else self._before, self._rows)

    def write(self, row: int, slots: slice, columns: Arrays) -> None:
        arrays, index = self.arrays, (row, slots)
        for name, values in columns.items():
            arrays[name][index] = values

    def note_ends(self, row: int, final_obs: Arrays) -> None:
        """Stores the last observations of ended episodes. Call it in the order of rows, then of slots."""
        if self._finals and self._finals[-1][0] == row:
            _, earlier = self._finals.pop()
            final_obs = {name: np.concatenate([earlier[name], last]) for name, last in final_obs.items()}
        self._finals.append((row, final_obs))

    def note_restart(self, row: int) -> None:
        """Notes that a row, which is invalid, has reset every environment."""
        self._restarts.append(row)

    def cut(self) -> Arrays:
        """Returns the fragment's arrays. Call it once for each `begin`, as it adds to the episodes' sums."""
        spec, first = self._spec, self._before
        end, columns = first + spec.length, dict(self.arrays)
        done = columns["terminated"] | columns["truncated"]
        columns["continues"] = columns["valid"] & ~done
        with np.errstate(over="ignore"):
            columns |= {name: columns[name].astype(np.float32) for name in filter(_is_reward, columns)}
        arrays = cut_steps(spec, columns, first)
        for name in spec.observations:
            arrays[name] = columns[name][first : end + 1]
            finals = [last[name] for row, last in self._finals if row < end]
            arrays[f"final_{name}"] = np.concatenate([columns[name][0, :0], *finals])
            if rows := spec.ahead.get(name):
                led_to = arrays[f"ahead/{name}"] = columns[name][end + 1 : end + 1 + rows].copy()
                for row, last in self._finals:
                    if end <= row < end + rows:
                        led_to[row - end, done[row]] = last[name]
        require_finite_rewards(arrays)
        arrays |= self._episode_sums(first, end, done)
        arrays["episode_success"] = columns["episode_success"][first:end][done[first:end]]
        self._kept = {name: array[spec.length : self._rows].copy() for name, array in self.arrays.items()}
        self.arrays = {}
        return arrays

    def _start_episodes(self) -> None:
        """Starts the sums of the open episodes."""
        self._returns = np.zeros(self._spec.envs)
        self._lengths = np.full(self._spec.envs, self._first_length, np.int64)

    def _episode_sums(self, first: int, end: int, done: Array) -> Arrays:
        returns, lengths = [], []
        for start, stop in itertools.pairwise(
            [first, *(row for row in self._restarts if first < row < end), end]
        ):
            if start in self._restarts:
                self._start_episodes()
            episodes, valid = _EndedEpisodes(done[start:stop]), self.arrays["valid"][start:stop]
            returns.append(episodes.sums(self.arrays["reward"][start:stop] * valid, self._returns))
            lengths.append(episodes.sums(valid, self._lengths))
        return {"episode_return": np.concatenate(returns), "episode_length": np.concatenate(lengths).clip(0)}


def buffer_rows(spec: FragmentSpec) -> tuple[int, int]:
    """How many rows lie before a fragment's first step, and how many there are in all."""
    before, after = max(spec.past.values(), default=0), max(spec.ahead.values(), default=0)
    return before, before + spec.length + after


def cut_steps(spec: FragmentSpec, columns: Mapping[str, Any], first: int) -> dict[str, Any]:
    """The columns of the fragment that starts at row `first`, and the steps around it that views need."""
    end = first + spec.length
    arrays = {name: columns[name][first:end] for name in spec.columns}
    arrays |= {f"past/{name}": columns[name][first - rows : first] for name, rows in spec.past.items()}
    arrays |= {f"ahead/{name}": columns[name][end : end + rows] for name, rows in spec.ahead.items()}
    return arrays


def _is_reward(name: str) -> bool:
    return name.startswith("reward")


def require_finite_rewards(arrays: Arrays) -> None:
    for name, values in arrays.items():
        column = name.removeprefix("ahead/")
        if _is_reward(column) and not np.isfinite(values).all():
            what = (
                "a reward" if column == "reward" else f"the reward signal '{column.removeprefix('reward/')}'"
            )
            raise StepError(
                f"{what} is {'NaN' if np.isnan(values).any() else 'infinite, or too large for float32'}"
            )


class _EndedEpisodes:
    """Splits each environment's steps into the episodes that end in the fragment, and one still open."""

    def __init__(self, done: Array) -> None:
        """done: [time, env]"""
        length, envs = done.shape
        is_start = np.ones((envs, length), bool)
        is_start[:, 1:] = done[:-1].T
        self._starts, self._is_open = np.flatnonzero(is_start), ~done[-1]
        time, env = np.divmod(np.flatnonzero(done), envs)
        self._ended = self._starts.searchsorted(env * length + time, "right") - 1
        self._last = self._starts.searchsorted(np.arange(1, envs + 1) * length) - 1

    def sums(self, values: Array, carried: Array) -> Array:
        """Sums values [time, env] over each episode that ends, and updates the open sums `carried` [env]."""
        rows = values.T.astype(carried.dtype, order="C")
        rows[:, 0] += carried
        sums: Array = np.add.reduceat(rows.ravel(), self._starts)
        carried[:] = np.where(self._is_open, sums[self._last], 0)
        ended: Array = sums[self._ended]
        return ended
