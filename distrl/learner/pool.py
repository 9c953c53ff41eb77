"""The pool of past versions that self-play trains against, and the current version's rating."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distrl.core.parameters import Parameters, PastVersion, Weights, prefixed, section, with_shape
from distrl.core.specs import Array, Arrays

_HALF_LIFE = 500  # in games, after which a result counts half, since the learner has moved on
_ELO_SCALE = 400  # so many points ahead win ten times as often as they lose
_RANGE, _HALVINGS = 2000.0, 24  # of the search for a rating, on either side of the pool's


@dataclass
class _Member:
    parameters: Parameters
    rating: float  # the learner's, when it was this version
    points: float = 0.0  # that the learner has lately won against it
    games: float = 0.0

    @property
    def score(self) -> float:
        """The learner's share of the points. It starts from one win and one loss."""
        return (self.points + 1) / (self.games + 2)


class OpponentPool:
    """Prioritised fictitious self-play (Vinyals et al. 2019): an opponent's weight is (1 - score)^2."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._members: list[_Member] = []  # oldest first

    def __len__(self) -> int:
        return len(self._members)

    @property
    def score(self) -> float | None:
        """The learner's share of the points in its recent games against the pool."""
        games = sum(one.games for one in self._members)
        return sum(one.points for one in self._members) / games if games else None

    def rating(self) -> float:
        """The Elo rating that would be expected to win the points that the learner has won."""
        members = self._members
        drawn = members[-1].rating, 0.5, 1.0  # one draw keeps it finite when every game was won or lost
        return performance_rating([*((one.rating, one.points, one.games) for one in members), drawn])

    def opponents(self) -> tuple[PastVersion, ...]:
        weights = [(1 - one.score) ** 2 for one in self._members]
        shares = (float(weight / sum(weights)) for weight in weights)
        return tuple(map(PastVersion, (one.parameters for one in self._members), shares))

    def add(self, parameters: Parameters) -> None:
        """A full pool drops the version that the learner beats most surely, and of equal ones the oldest."""
        rating = self.rating() if self._members else 0.0
        if len(self._members) >= self._size:
            del self._members[int(np.argmax([one.score for one in self._members]))]
        plain = Weights(parameters.weights.flat, parameters.weights.layout)  # which keeps no critic alive
        self._members.append(_Member(replace(parameters, weights=plain, opponents=()), rating))

    def add_results(self, matches: Array) -> None:
        """`matches` [..., 3] has a version, the points won against it, and the games."""
        versions, points, games = matches.reshape(-1, 3).T
        kept = 0.5 ** (games.sum() / _HALF_LIFE)
        for member in self._members:
            own = versions == member.parameters.version
            member.points = float(kept * member.points + points[own].sum())
            member.games = float(kept * member.games + games[own].sum())

    def state(self) -> Arrays:
        table = [(one.parameters.version, one.rating, one.points, one.games) for one in self._members]
        state = {"members": np.array(table, np.float64)}
        for number, member in enumerate(self._members):
            state |= prefixed(f"{number}/policy", member.parameters.weights.named())
            state |= prefixed(f"{number}/statistics", member.parameters.statistics)
        return state

    def load(self, state: Arrays, like: Weights) -> None:
        """Each version must have the shapes of `like`."""
        self._members = []
        for number, (version, rating, points, games) in enumerate(state["members"][: self._size].tolist()):
            if not (0 <= points <= games and 0 <= version < 2**53):
                raise ValueError("its pool's results are not those of any run")
            shaped = functools.partial(with_shape, section(f"{number}/policy", state))
            weights = Weights.of({name: shaped(name, shape) for name, shape in like.layout.items()})
            parameters = Parameters(int(version), weights, section(f"{number}/statistics", state))
            self._members.append(_Member(parameters, rating, points, games))


def performance_rating(results: Sequence[tuple[float, float, float]]) -> float:
    """Each result is an opponent's rating, the points won against it, and the games."""
    ratings, points, games = np.array(results).T
    low, high = ratings.min() - _RANGE, ratings.max() + _RANGE
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        odds = 10 ** np.clip((ratings - middle) / _ELO_SCALE, -30, 30)
        low, high = (middle, high) if (games / (1 + odds)).sum() < points.sum() else (low, middle)
    return float((low + high) / 2)
