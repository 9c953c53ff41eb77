"""Reads environments' `info` for the metrics: sums of its numbers by name, and an episode's success."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.core.specs import Array
from distrl.envs.results import StepError

MAX_INFO_NAMES = 128
MAX_NAME_LENGTH = 100
MAX_DEPTH = 4
# Stable-Baselines3 and the arms of Gymnasium-Robotics use the first. Its mazes, Meta-World and ManiSkill use
# the second, which others may use for something that happens in each step.
IS_SUCCESS, _SUCCESS = "is_success", "success"
_FLOATS = frozenset((float, np.float64, np.float32))
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)

Sums = dict[str, tuple[float, float]]  # name: sum, count


class InfoSums:
    """A sum and a count for each of the first `MAX_INFO_NAMES` names. Nested keys are joined by dots."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}
        self.overflowed = False

    def add(self, name: str, total: float, count: float) -> None:
        sums = self._sums.get(name)
        if sums is None:
            if len(self._sums) >= MAX_INFO_NAMES or len(name) > MAX_NAME_LENGTH or not name.isprintable():
                self.overflowed = True
                return
            sums = self._sums[name] = [0.0, 0.0]
        if math.isfinite(sums[0] + total):
            sums[0] += total
            sums[1] += count

    def add_each(self, infos: Iterable[Any]) -> None:
        for info in filter(None, infos):
            if type(info) is not dict and not isinstance(info, Mapping):
                raise StepError(f"info should be a dict, not {type(info).__name__}")
            self.add_single(info)

    def add_single(self, info: Mapping[Any, Any], prefix: str = "") -> None:
        for key, value in info.items():
            # The usual case, which an actor meets several times for every step, goes without a call.
            if type(value) in _FLOATS and not prefix and (sums := self._sums.get(key)):
                if math.isfinite(total := sums[0] + float(value)):
                    sums[0] = total
                    sums[1] += 1
            elif isinstance(value, _NUMBERS) and not (
                isinstance(value, int) and abs(value) > sys.float_info.max
            ):
                self.add(f"{prefix}{key}", float(value), 1)
            elif isinstance(value, dict) and prefix.count(".") < MAX_DEPTH:
                self.add_single(value, f"{prefix}{key}.")

    def add_batched(self, info: Mapping[Any, Any], counted: Array, prefix: str = "") -> None:
        """Adds the rows `counted` [env] of a vector environment's info, where `_key` flags who gave `key`."""
        for key, value in info.items():
            if str(key).startswith("_") or key in ("final_obs", "final_info"):
                continue
            if isinstance(value, np.ndarray) and value.shape == counted.shape:
                flags = info.get(f"_{key}")
                self._add_array(f"{prefix}{key}", value[counted if flags is None else counted & flags])
            elif isinstance(value, dict) and prefix.count(".") < MAX_DEPTH:
                self.add_batched(value, counted, f"{prefix}{key}.")

    def _add_array(self, name: str, values: Array) -> None:
        # Gymnasium gathers NumPy's booleans in an array of objects.
        if values.dtype.kind == "O" and len(values) and isinstance(values[0], np.bool_):
            values = np.equal(values, True)
        if values.dtype.kind == "f":
            values = values[np.isfinite(values)]
        elif values.dtype.kind not in "biu":
            return
        self.add(name, float(np.add.reduce(values)), len(values))

    def add_log(self, log: Mapping[Any, Any]) -> None:
        """Adds a batched simulator's statistics. Each counts once, and an array counts as its mean."""
        for name, value in log.items():
            if isinstance(value, _NUMBERS) or (_is_numeric(value) and value.size):
                self.add(str(name).removeprefix("/"), float(np.mean(value, dtype=float)), 1)

    def merge(self, drained: Mapping[str, Sequence[float]], overflowed: bool) -> None:
        """Adds the result of another instance's `drain`."""
        self.overflowed |= overflowed
        for name, (total, count) in drained.items():
            self.add(name, total, count)

    def drain(self) -> Sums:
        """Returns each name's sum and count since the last call. Known names still count to the limit."""
        drained = {name: (total, count) for name, (total, count) in self._sums.items() if count}
        self._sums = {name: [0.0, 0.0] for name in self._sums}
        return drained


def drain_means(steps: InfoSums, finals: InfoSums) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the means over steps, and those over the last steps of episodes.

    `is_success` describes a whole episode, so both have its mean over last steps.
    """
    by_step, by_episode = (
        {name: total / count for name, (total, count) in sums.drain().items()} for sums in (steps, finals)
    )
    by_step.pop(IS_SUCCESS, None)
    if IS_SUCCESS in by_episode:
        by_step[IS_SUCCESS] = by_episode[IS_SUCCESS]
    return by_step, by_episode


def logged_success(log: Mapping[Any, Any]) -> dict[str, Any]:
    """The part of a simulator's log that also counts as of last steps: its own `is_success`, a rate."""
    return {IS_SUCCESS: log[IS_SUCCESS]} if IS_SUCCESS in log else {}


def success_key(info: Mapping[str, Any]) -> str | None:
    return IS_SUCCESS if IS_SUCCESS in info else _SUCCESS if _SUCCESS in info else None


def success_of(info: Mapping[str, Any] | None) -> float:
    """From the info of an episode's last step: a number from 0 to 1, or `UNKNOWN_SUCCESS`."""
    return _as_success(info[key]) if info and (key := success_key(info)) else UNKNOWN_SUCCESS


def batched_success(info: Mapping[str, Any], envs: int) -> Array | None:
    """`success_of` [env] for a vector environment's info. None if it has no value for each environment."""
    if not (key := success_key(info)):
        return None
    values = info[key]
    if (
        not isinstance(values, np.ndarray | list | tuple)
        or getattr(values, "ndim", 1) == 0
        or len(values) != envs
    ):
        return None
    if _is_numeric(values) and np.size(values) == envs:
        numbers = np.ravel(values).astype(np.float32).clip(0, 1)
    else:
        numbers = np.array([_as_success(one) for one in values], np.float32)
    return np.where(info.get(f"_{key}", True) & ~np.isnan(numbers), numbers, np.float32(UNKNOWN_SUCCESS))


def success_rate(successes: Sequence[float] | Array) -> float | None:
    """None if no episode has said. Otherwise one that has not is a failure, as many only report a success."""
    values = np.asarray(successes, float)
    return float(values.clip(0).mean()) if (values >= 0).any() else None


def _as_success(value: Any) -> float:
    if getattr(value, "shape", None) is not None and math.prod(value.shape) == 1:  # of NumPy, torch or JAX
        value = value.item()
    return float(min(max(value, 0), 1)) if isinstance(value, _NUMBERS) and value == value else UNKNOWN_SUCCESS


def has_log(info: Mapping[str, Any]) -> bool:
    """With the flags `_log`, Gymnasium has gathered it from single environments."""
    return isinstance(info.get("log"), dict) and "_log" not in info


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
