"""Sums the numbers in environments' `info` by name, for the metrics."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from distrl.core.specs import Array
from distrl.envs.results import StepError

MAX_INFO_NAMES = 128
MAX_NAME_LENGTH = 100
MAX_DEPTH = 4
_FLOATS = frozenset((float, np.float64, np.float32))
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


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
            if isinstance(value, dict) and prefix.count(".") < MAX_DEPTH:
                self.add_batched(value, counted, f"{prefix}{key}.")
            elif _is_numeric(value) and value.shape == counted.shape:
                given = value[counted & info.get(f"_{key}", True) & np.isfinite(value)]
                self.add(f"{prefix}{key}", float(given.sum()), len(given))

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

    def drain(self) -> dict[str, tuple[float, float]]:
        """Returns each name's sum and count since the last call. Known names still count to the limit."""
        drained = {name: (total, count) for name, (total, count) in self._sums.items() if count}
        self._sums = {name: [0.0, 0.0] for name in self._sums}
        return drained


def has_log(info: Mapping[str, Any]) -> bool:
    """With the flags `_log`, Gymnasium has gathered it from single environments."""
    return isinstance(info.get("log"), dict) and "_log" not in info


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
