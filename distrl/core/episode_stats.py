"""Episode statistics: the means of recent episodes, and the result of a match."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.specs import Array

RECENT_EPISODES = 100
_IDLE_ROUNDS = 8  # an actor is dropped after this many fragments per actor have come without one from it
_COLUMNS = ("episode_return", "episode_length", "episode_success")
_Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations


class RecentMeans(NamedTuple):
    mean_return: float
    mean_length: float
    episodes: int
    is_full: bool  # every environment has contributed its full number of episodes
    success_rate: float | None = None  # None until an episode has said whether it was a success


class RecentEpisodes:
    """Averages about 100 recent episodes, with equal weight for each environment.

    A plain mean of the latest episodes would favour the environments whose episodes are short. An episode
    of length 0 was shortened to spread the episodes' ends, and is left out. Once an episode has said
    whether it was a success, one that does not say is a failure.
    """

    def __init__(self, first_version: int = 0) -> None:
        """Episodes that may have begun before the policy version `first_version` are left out."""
        self._first_version, self._has_success = first_version, False
        self._rows: dict[int, int] = {}  # each actor's row in the table
        self._table: Array = np.zeros(0)
        self._fragments = 0

    def add(self, batch: Fragment, sources: Sequence[int]) -> RecentMeans | None:
        """`batch` joins one fragment from each actor in `sources`. Returns None if there is no new mean."""
        if batch.version < self._first_version:
            return None
        valid, parts = batch["valid"], len(sources)
        slots = valid.shape[1] // parts
        rows, table = self._rows_for(sources, slots), self._table
        self._fragments += parts
        np.add.at(table["age"], rows, 1)
        table["last_seen"][rows] = self._fragments
        table["has_acted"][rows] |= valid.any(0).reshape(parts, slots)
        if not len(lengths := batch["episode_length"]):
            return None
        part, slot = np.divmod(np.nonzero(batch.done)[1], slots)
        envs = rows[part] * slots + slot
        if self._first_version and table["is_forgotten"].any():
            lengths = np.where(self._pop_forgotten(envs, part), 0, lengths)
        if not len(whole := np.flatnonzero(lengths)):
            return None
        envs, part = envs[whole], part[whole]
        self._has_success = self._has_success or bool(batch["episode_success"].max() >= 0)
        order = np.argsort(envs * parts + part, kind="stable")  # each environment's, from first to last
        envs = envs[order]
        at = np.divmod(envs, slots)
        numbers = table["ended"][at] + np.arange(len(envs)) - envs.searchsorted(envs)
        table["ended"][at] = numbers + 1  # of repeated indices, the last one counts
        for name in _COLUMNS[: 2 + self._has_success]:
            table[name][*at, numbers % _episodes_per_env(slots)] = batch[name][whole[order]]
        return self._mean()

    def _pop_forgotten(self, envs: Array, part: Array) -> Array:
        """Flags the first of each environment's episodes [episode], if it may have begun too early."""
        is_forgotten = self._table["is_forgotten"]
        order = np.lexsort((part, envs))
        ended, first = np.unique(envs[order], return_index=True)
        at, flags = np.divmod(ended, is_forgotten.shape[1]), np.zeros(len(envs), bool)
        flags[order[first]] = is_forgotten[at]
        is_forgotten[at] = False
        return flags

    def _rows_for(self, sources: Sequence[int], slots: int) -> Array:
        if new_sources := [source for source in dict.fromkeys(sources) if source not in self._rows]:
            added = np.zeros(len(new_sources), _actor_dtype(slots))
            added["is_forgotten"] = self._first_version > 0
            self._table = np.concatenate([self._table, added]) if self._rows else added
            self._rows = {source: row for row, source in enumerate([*self._rows, *new_sources])}
        return np.array([self._rows[source] for source in sources])

    def _drop_idle_actors(self) -> None:
        is_active = self._fragments - self._table["last_seen"] <= _IDLE_ROUNDS * len(self._table)
        if not is_active.all():
            self._table = self._table[is_active]
            kept = (source for source, row in self._rows.items() if is_active[row])
            self._rows = {source: row for row, source in enumerate(kept)}

    def _mean(self) -> RecentMeans | None:
        """Average the environments that have run for longer than any first episode still under way."""
        self._drop_idle_actors()
        table = self._table
        has_ended = table["ended"] > 0
        horizon = table["age"][(table["has_acted"] & ~has_ended).any(1)].max(initial=0)
        actor, slot = np.nonzero(has_ended & (table["age"] > horizon)[:, None])
        if not len(actor):
            return None
        depth = _episodes_per_env(has_ended.shape[1])
        wanted = min(_episodes_per_env(len(actor)), depth)
        numbers = table["ended"][actor, slot, None] - 1 - np.arange(wanted)  # [env, episode]
        exists, at = numbers >= 0, (actor[:, None], slot[:, None], numbers % depth)
        counts = exists.sum(1)

        def mean(values: Array) -> float:
            return float(((values * exists).sum(1) / counts).mean())

        means = mean(table["episode_return"][at]), mean(table["episode_length"][at])
        success_rate = mean(table["episode_success"][at].clip(0)) if self._has_success else None
        return RecentMeans(*means, int(counts.sum()), bool(exists.all()), success_rate)


def _episodes_per_env(envs: int) -> int:
    return max(round(RECENT_EPISODES / envs), 1)


def _actor_dtype(slots: int) -> np.dtype[np.void]:
    """One actor's row. Times count fragments, and each environment has a ring buffer of episodes."""
    ring = slots, _episodes_per_env(slots)
    return np.dtype(
        [
            *(("age", int), ("last_seen", int), ("ended", int, (slots,)), ("has_acted", bool, (slots,))),
            ("is_forgotten", bool, (slots,)),  # the episode under way does not count
            *((name, float, ring) for name in _COLUMNS),
        ],
        align=True,
    )


class MatchResult(NamedTuple):
    wins: int
    draws: int
    losses: int

    @property
    def games(self) -> int:
        return sum(self)

    @property
    def score(self) -> float:
        """The fraction of points won, where a draw is half a point."""
        return (self.wins + self.draws / 2) / self.games

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the score. It is conservative when there are draws."""
        score, pull = self.score, _Z_95**2 / self.games
        centre, half = score + pull / 2, math.sqrt(pull * score * (1 - score) + pull**2 / 4)
        return max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0)

    def __str__(self) -> str:
        return f"{self.wins} won, {self.draws} drawn, {self.losses} lost"
