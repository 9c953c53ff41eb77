"""Summaries of episodes: the mean of recent returns, and the result of a match."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.specs import Array

RECENT_EPISODES = 100
_SILENT_TURNS = 8  # an actor is forgotten when all could have delivered this often without it


class RecentMeans(NamedTuple):
    mean_return: float
    mean_length: float
    episodes: int
    is_full: bool  # no environment would give more of them


class RecentEpisodes:
    def __init__(self) -> None:
        self._places: dict[int, int] = {}  # of each actor in the table
        self._table: Array = np.zeros(0)
        self._fragments = 0

    def add(self, batch: Fragment, sources: Sequence[int]) -> RecentMeans | None:
        """`batch` is a fragment of each of these actors, side by side. None if there is no news."""
        valid, parts = batch["valid"], len(sources)
        slots = valid.shape[1] // parts
        places, table = self._seat(sources, slots), self._table
        self._fragments += parts
        np.add.at(table["age"], places, 1)
        table["heard_at"][places] = self._fragments
        table["has_acted"][places] |= valid.any(0).reshape(parts, slots)
        if not len(batch["episode_return"]):
            return None
        part, slot = np.divmod(np.nonzero(batch.done)[1], slots)
        envs = places[part] * slots + slot
        order = np.argsort(envs * parts + part, kind="stable")  # each environment's, from first to last
        envs = envs[order]
        at = np.divmod(envs, slots)
        numbers = table["ended"][at] + np.arange(len(envs)) - envs.searchsorted(envs)
        table["ended"][at] = numbers + 1  # of repeated indices, the last holds
        for name in ("episode_return", "episode_length"):
            table[name][*at, numbers % _each_gives(slots)] = batch[name][order]
        return self._mean()

    def _seat(self, sources: Sequence[int], slots: int) -> Array:
        if newcomers := [source for source in dict.fromkeys(sources) if source not in self._places]:
            rows = np.zeros(len(newcomers), _row(slots))
            self._table = np.concatenate([self._table, rows]) if self._places else rows
            self._places = {source: place for place, source in enumerate([*self._places, *newcomers])}
        return np.array([self._places[source] for source in sources])

    def _forget_the_silent(self) -> None:
        is_heard = self._fragments - self._table["heard_at"] <= _SILENT_TURNS * len(self._table)
        if not is_heard.all():
            self._table = self._table[is_heard]
            kept = (source for source, place in self._places.items() if is_heard[place])
            self._places = {source: place for place, source in enumerate(kept)}

    def _mean(self) -> RecentMeans | None:
        """Of the environments that have run for longer than any first episode that is still under way."""
        self._forget_the_silent()
        table = self._table
        has_ended = table["ended"] > 0
        horizon = table["age"][(table["has_acted"] & ~has_ended).any(1)].max(initial=0)
        actor, slot = np.nonzero(has_ended & (table["age"] > horizon)[:, None])
        if not len(actor):
            return None
        depth = _each_gives(has_ended.shape[1])
        wanted = min(_each_gives(len(actor)), depth)
        numbers = table["ended"][actor, slot, None] - 1 - np.arange(wanted)  # [env, episode]
        exists, at = numbers >= 0, (actor[:, None], slot[:, None], numbers % depth)
        counts = exists.sum(1)
        mean_return, mean_length = (
            float(((table[name][at] * exists).sum(1) / counts).mean())
            for name in ("episode_return", "episode_length")
        )
        return RecentMeans(mean_return, mean_length, int(counts.sum()), bool(exists.all()))


def _each_gives(envs: int) -> int:
    return max(round(RECENT_EPISODES / envs), 1)


def _row(slots: int) -> np.dtype[np.void]:
    """What is known of one actor. Times are in fragments, and each environment's episodes lie in a ring."""
    ring = slots, _each_gives(slots)
    return np.dtype(
        [
            *(("age", int), ("heard_at", int), ("ended", int, (slots,)), ("has_acted", bool, (slots,))),
            *(("episode_return", float, ring), ("episode_length", float, ring)),
        ],
        align=True,
    )


_Z = 1.959964  # 95% of a normal distribution lies within so many deviations


class MatchResult(NamedTuple):
    wins: int
    draws: int
    losses: int

    @property
    def games(self) -> int:
        return sum(self)

    @property
    def score(self) -> float:
        """The share of the points, with half of one for a draw."""
        return (self.wins + self.draws / 2) / self.games

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%. Draws vary less than wins and losses do, so with draws it is on the safe side."""
        score, pull = self.score, _Z**2 / self.games
        centre, half = score + pull / 2, math.sqrt(pull * score * (1 - score) + pull**2 / 4)
        return max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0)

    def __str__(self) -> str:
        return f"{self.wins} won, {self.draws} drawn, {self.losses} lost"
