"""Checks an environment's observations against its space, and reads them as one column for each leaf."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array, Arrays
from distrl.envs.nested import to_numpy
from distrl.envs.results import StepError

if TYPE_CHECKING:  # workers do without pydantic
    from distrl.core.spaces import ObservationPart

_MIN_SIZE = 1000.0  # below it, what float32 drops cannot be told from the jitter of a body at rest
_NOISE, _RELATIVE_NOISE = 1e-5, 1e-13  # standard deviations that a constant may have from its arithmetic
_MIN_ROWS, _MIN_EPISODES = 1024, 4  # before the first check; episodes are counted per environment
_ENDLESS = 10_000  # steps after which a check no longer waits for episodes to end
_GROWTH = 1.5  # the factor on the variance since the last check above which a value may yet vary widely


class NotBytes(StepError):
    """The space has the type uint8, but a value is no whole number from 0 to 255."""


class ObservationReader:
    """Reads observations into new arrays [env, ...], since an environment may reuse its own."""

    def __init__(self, parts: Mapping[str, "ObservationPart"]) -> None:
        self._leaves = {name: _LeafReader(part) for name, part in parts.items()}

    def listed(self, observations: Sequence[Any]) -> Arrays:
        return {name: leaf.read(observations, is_list=True) for name, leaf in self._leaves.items()}

    def batched(self, observations: Any) -> Arrays:
        """Reads a vector environment's observation, whose leaves are [env, ...]."""
        return {name: leaf.read(observations, is_list=False) for name, leaf in self._leaves.items()}

    def after_step(
        self, observations: Any, terminated: Array, before: Arrays | None = None, is_list: bool = True
    ) -> Arrays:
        """Like `listed` or `batched`, but lenient for the rows that have `terminated` [env].

        No action follows such an observation. A leaf of it that is missing, NaN or outside its space keeps
        its value from `before` the step. Without `before`, it is zero or the first of its choices.
        """
        return {
            name: leaf.after_step(observations, is_list, terminated, before[name] if before else None)
            for name, leaf in self._leaves.items()
        }

    def write(self, observation: Any, columns: Arrays, row: int) -> None:
        """Writes one observation into a row of `columns`. Their reader must call `checked`."""
        for name, leaf in self._leaves.items():
            columns[name][row] = leaf.conform(observation)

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
            try:
                values = np.array(found, self._dtype, order="C")
            except (TypeError, RuntimeError):  # as for a tensor on a GPU, or with a gradient
                values = np.array(to_numpy(tuple(found)), self._dtype, order="C")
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
        if len(running := np.flatnonzero(~terminated)):
            values[running] = self.read(observations, is_list, running)
        for row in np.argwhere(terminated):
            with contextlib.suppress(StepError):
                values[row] = self.read(observations, is_list, row)
        return values

    def conform(self, observation: Any) -> Any:
        """Returns the leaf in the column's shape and type, without calling NumPy if it has them."""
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


class PrecisionLost(InputError):
    """An observation varies only in digits that float32 drops. Every actor would find the same."""


class PrecisionCheck:
    """Stops a run whose observations vary only in the digits that float32 drops, as a Unix time does.

    It follows the values that start large and in a wider type, and sets `is_on` to false when none is left.
    """

    def __init__(self, parts: Iterable["ObservationPart"]) -> None:
        self._leaves = [_LeafVariance(part) for part in parts if part.column.dtype == "float32"]
        self.is_on = False
        self._rows = self._steps = self._envs = self._episodes = 0
        self._next_check = _MIN_ROWS

    def add(self, observations: Any, ended: int, rows: Array | None = None) -> None:
        """Adds the observations after a step that `ended` so many episodes: a list, or `rows` of a batch."""
        self._episodes += ended
        if not (count := len(observations) if rows is None else int(np.count_nonzero(rows))):
            return
        for leaf in self._leaves:
            if rows is None:
                leaf.add(np.array([np.ravel(leaf.select(one)) for one in observations]))
            else:
                leaf.add(np.asarray(leaf.select(observations))[rows].reshape(count, -1))
        self._rows, self._steps, self._envs = self._rows + count, self._steps + 1, max(self._envs, count)
        has_seen_episodes = self._episodes >= _MIN_EPISODES * self._envs or self._steps >= _ENDLESS
        if self._rows >= self._next_check and has_seen_episodes:
            self._next_check = 2 * self._rows
            for leaf in self._leaves:
                leaf.check(self._rows)
        self._leaves = [leaf for leaf in self._leaves if leaf.indices is None or len(leaf.indices)]
        self.is_on = bool(self._leaves)


class _LeafVariance:
    """Compares the variation of a leaf's values before and after rounding to float32."""

    def __init__(self, part: "ObservationPart") -> None:
        self._name, self._path = part.name, part.path
        self.indices: Array | None = None  # of the values that are followed, in the flat leaf

    def select(self, observation: Any) -> Any:
        return functools.reduce(operator.getitem, self._path, observation)

    def _begin(self, first: Array) -> None:
        is_wide = not np.can_cast(first.dtype, np.float32)
        sizes = np.abs(first.astype(float))
        self.indices = np.flatnonzero((sizes >= _MIN_SIZE) & is_wide)
        self._first = first[self.indices].astype(np.longdouble)
        self._noise = np.maximum(_NOISE, _RELATIVE_NOISE * sizes[self.indices]) * (first.dtype.kind == "f")
        self._sums, self._variance = np.zeros((5, len(self.indices))), np.zeros(len(self.indices))

    def add(self, found: Array) -> None:
        """Adds values [env, value]."""
        if self.indices is None:
            self._begin(found[0])
        wide = found[:, self.indices].astype(np.longdouble)  # it holds any int64
        given = wide - self._first
        kept = wide.astype(np.float32) - self._first.astype(np.float32)
        self._sums += np.array([given, kept, given * given, kept * kept, given * kept], float).sum(1)

    def check(self, rows: int) -> None:
        """Drops the values that float32 keeps well. Raises once a lost variation has stopped growing."""
        assert self.indices is not None
        given, kept, *products = self._sums / rows
        variance, kept_variance, covariance = products - np.array([given * given, kept * kept, given * kept])
        is_lost = (variance > self._noise**2) & (covariance**2 <= variance * kept_variance / 2)
        for one in np.flatnonzero(is_lost & (variance < _GROWTH * self._variance)):
            raise PrecisionLost(
                f"{self._name} stays near {float(self._first[one]):,.0f} at index {self.indices[one]}, and "
                f"varies by about {np.sqrt(variance[one]):.2g}. Networks take float32, which loses that. "
                "Subtract the offset in the environment or a wrapper, or if the variation means nothing, "
                "return the value as float32."
            )
        self.indices, self._first = self.indices[is_lost], self._first[is_lost]
        self._noise, self._variance = self._noise[is_lost], variance[is_lost]
        self._sums = self._sums[:, is_lost]
