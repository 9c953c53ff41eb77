"""An environment's observations, checked against its space, as one column for each leaf."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.core.specs import Array, Arrays
from distrl.envs.results import StepError

if TYPE_CHECKING:  # workers do without pydantic
    from distrl.core.spaces import ObservationPart


class NotBytes(StepError):
    """The space is of uint8, and a value is not."""


class ObservationReader:
    """Returns new arrays [env, ...], since an environment may reuse its own."""

    def __init__(self, parts: Mapping[str, "ObservationPart"]) -> None:
        self._leaves = {name: _LeafReader(part) for name, part in parts.items()}

    def listed(self, observations: Sequence[Any]) -> Arrays:
        return {name: leaf.read(observations, is_list=True) for name, leaf in self._leaves.items()}

    def batched(self, observations: Any) -> Arrays:
        """From a vector environment, whose nesting holds arrays over all environments."""
        return {name: leaf.read(observations, is_list=False) for name, leaf in self._leaves.items()}

    def after_step(
        self, observations: Any, terminated: Array, before: Arrays | None = None, is_list: bool = True
    ) -> Arrays:
        """As `listed` or `batched`, but the observation that comes with a termination may be anything.

        No action follows it. A part that is missing, NaN or outside its space keeps its value from `before`
        the step, or without that is zero, or the first of its choices.
        """
        return {
            name: leaf.after_step(observations, is_list, terminated, before[name] if before else None)
            for name, leaf in self._leaves.items()
        }

    def write(self, observation: Any, columns: Arrays, row: int) -> None:
        """One observation into a row of `columns`. Whoever reads them must call `checked`."""
        for name, leaf in self._leaves.items():
            columns[name][row] = leaf.fitting(observation)

    def checked(self, columns: Arrays) -> Arrays:
        return {name: leaf.check(columns[name]) for name, leaf in self._leaves.items()}


class _LeafReader:
    def __init__(self, part: "ObservationPart") -> None:
        self._name, self._path, self._shape = part.name, part.path, part.shape
        self._dtype = None if part.is_bytes else part.column.dtype
        self._stored = np.dtype(part.column.dtype)
        self.check = self._bytes if part.is_bytes else self._discrete if part.choices else self._finite
        self._first = np.reshape(part.starts, part.shape) if part.choices else np.zeros((), self._stored)
        if part.choices:
            self._end = self._first + np.reshape(part.choices, part.shape)

    def read(self, observations: Any, is_list: bool, rows: Array | None = None) -> Array:
        found = observations
        try:
            if rows is not None and is_list:
                found = observations = [observations[row] for row in rows.tolist()]
            for key in self._path:
                found = [one[key] for one in found] if is_list else found[key]
            if rows is not None and not is_list:
                found = np.asarray(found)[rows]
            values = np.array(found, self._dtype, order="C")
        except (KeyError, IndexError, TypeError, ValueError, OverflowError):
            if is_list and len(observations) > 1:  # they may differ in shape, and one alone says how
                return np.concatenate([self.read([one], is_list=True) for one in observations])
            raise StepError(f"{self._name} is missing, or is not an array of numbers") from None
        if (shape := values.shape[1:]) != self._shape:
            if not math.prod(shape) == math.prod(self._shape) == 1:  # one number, in brackets or not
                raise StepError(f"{self._name} has the shape {shape}, but its space has {self._shape}")
            values = values.reshape(-1, *self._shape)
        return self.check(values)

    def after_step(self, observations: Any, is_list: bool, terminated: Array, before: Array | None) -> Array:
        try:
            return self.read(observations, is_list)
        except StepError:
            if not terminated.any():
                raise
        values = np.empty((len(terminated), *self._shape), self._stored)
        values[...] = self._first if before is None else before
        if len(going_on := np.flatnonzero(~terminated)):
            values[going_on] = self.read(observations, is_list, going_on)
        for row in np.argwhere(terminated):
            with contextlib.suppress(StepError):
                values[row] = self.read(observations, is_list, row)
        return values

    def fitting(self, observation: Any) -> Any:
        """With the column's shape and type. One that has them already costs no call of NumPy."""
        found = observation
        for key in self._path:
            found = found.get(key) if type(found) is dict else None
        if type(found) is np.ndarray and found.shape == self._shape and found.dtype == self._stored:
            return found
        return self.read([observation], is_list=True)[0]

    def _finite(self, values: Array) -> Array:
        if np.count_nonzero(np.isfinite(values)) != values.size:  # quicker than `all` on a small batch
            flat = values.reshape(len(values), -1)
            env, index = np.argwhere(~np.isfinite(flat))[0]
            found = "NaN" if np.isnan(flat[env, index]) else "infinity"
            raise StepError(f"{self._name} holds {found} at index {index}")
        return values

    def _discrete(self, values: Array) -> Array:
        if (outside := (values < self._first) | (values >= self._end)).any():
            raise StepError(f"{self._name} holds {values[outside][0]}, which is outside its space")
        return values

    def _bytes(self, values: Array) -> Array:
        if values.dtype in (np.uint8, np.bool_):
            return values.view(np.uint8)
        if values.dtype.kind not in "iuf":
            raise StepError(f"{self._name} is not an array of numbers")
        with np.errstate(invalid="ignore"):
            converted = values.astype(np.uint8)
        if (changed := converted != values).any():
            raise NotBytes(
                f"{self._name} holds {values[changed][0]}, but its space is of whole numbers from 0 to 255. "
                "Give the space the dtype of the values"
            )
        return converted
