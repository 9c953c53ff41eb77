"""Stops a run whose observations vary only in the digits that float32 drops, as a Unix time does."""

import functools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array

if TYPE_CHECKING:  # workers do without pydantic
    from distrl.core.spaces import ObservationPart

_LEAST_SIZE = 1000.0  # below it, what float32 drops cannot be told from the jitter of a body at rest
_NOISE, _RELATIVE_NOISE = 1e-5, 1e-13  # standard deviations that a constant may have from its arithmetic
_LEAST_ROWS, _LEAST_EPISODES = 1024, 4  # before a first look; the episodes are those of each environment
_ENDLESS = 10_000  # steps after which a look no longer waits for episodes to end
_GROWTH = 1.5  # of the variance since the last look, at which a value may be on its way to vary widely


class LostDigits(InputError):
    """Every actor would meet it."""


class RoundingWatch:
    """Follows the values that start large and in a wider type. With none, `is_on` lasts for one step."""

    def __init__(self, parts: Iterable["ObservationPart"]) -> None:
        self._leaves = [_LeafRange(part) for part in parts if part.column.dtype == "float32"]
        self.is_on = False
        self._rows = self._steps = self._envs = self._episodes = 0
        self._next_look = _LEAST_ROWS

    def add(self, observations: Any, ended: int, rows: Array | None = None) -> None:
        """Those to act on after a step that `ended` so many episodes: a list, or `rows` of a batch."""
        self._episodes += ended
        if not (count := len(observations) if rows is None else int(np.count_nonzero(rows))):
            return
        for leaf in self._leaves:
            if rows is None:
                leaf.add(np.array([np.ravel(leaf.within(one)) for one in observations]))
            else:
                leaf.add(np.asarray(leaf.within(observations))[rows].reshape(count, -1))
        self._rows, self._steps, self._envs = self._rows + count, self._steps + 1, max(self._envs, count)
        has_seen_episodes = self._episodes >= _LEAST_EPISODES * self._envs or self._steps >= _ENDLESS
        if self._rows >= self._next_look and has_seen_episodes:
            self._next_look = 2 * self._rows
            for leaf in self._leaves:
                leaf.look(self._rows)
        self._leaves = [leaf for leaf in self._leaves if leaf.places is None or len(leaf.places)]
        self.is_on = bool(self._leaves)


class _LeafRange:
    def __init__(self, part: "ObservationPart") -> None:
        self._name, self._path = part.name, part.path
        self.places: Array | None = None  # of the values that are followed, in the flat leaf

    def within(self, observation: Any) -> Any:
        return functools.reduce(operator.getitem, self._path, observation)

    def _begin(self, first: Array) -> None:
        is_wide = not np.can_cast(first.dtype, np.float32)
        sizes = np.abs(first.astype(float))
        self.places = np.flatnonzero((sizes >= _LEAST_SIZE) & is_wide)
        self._first = first[self.places].astype(np.longdouble)
        self._noise = np.maximum(_NOISE, _RELATIVE_NOISE * sizes[self.places]) * (first.dtype.kind == "f")
        self._sums, self._variance = np.zeros((5, len(self.places))), np.zeros(len(self.places))

    def add(self, found: Array) -> None:
        """[env, value]"""
        if self.places is None:
            self._begin(found[0])
        wide = found[:, self.places].astype(np.longdouble)  # it holds any int64
        given = wide - self._first
        kept = wide.astype(np.float32) - self._first.astype(np.float32)
        self._sums += np.array([given, kept, given * given, kept * kept, given * kept], float).sum(1)

    def look(self, rows: int) -> None:
        """Goes on with those whose variation is lost, until it is clear that it will not grow."""
        assert self.places is not None
        given, kept, *products = self._sums / rows
        variance, kept_variance, covariance = products - np.array([given * given, kept * kept, given * kept])
        is_lost = (variance > self._noise**2) & (covariance**2 <= variance * kept_variance / 2)
        for one in np.flatnonzero(is_lost & (variance < _GROWTH * self._variance)):
            raise LostDigits(
                f"{self._name} stays near {float(self._first[one]):,.0f} at index {self.places[one]}, and "
                f"varies by about {np.sqrt(variance[one]):.2g}. Networks take float32, which loses that. "
                "Subtract the offset in the environment or a wrapper, or if the variation means nothing, "
                "return the value as float32."
            )
        self.places, self._first, self._noise = (
            one[is_lost] for one in (self.places, self._first, self._noise)
        )
        self._sums, self._variance = self._sums[:, is_lost], variance[is_lost]
