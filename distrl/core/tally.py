"""The result of a match."""

import math
from typing import NamedTuple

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
