"""What an evaluation finds: each episode's figures, their summary, and the form that users get."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from distrl.envs.info import InfoSums, drain_means, success_of, success_rate
from distrl.envs.results import StepError
from distrl.evaluation.match import SIDES, Match

Sums = Mapping[str, Sequence[float]]  # as `InfoSums.drain` returns them


class PlayedEpisode(NamedTuple):
    """Only plain values, since a worker sends it as JSON."""

    episode_return: float
    length: int
    is_capped: bool  # it had not ended after `max_steps`
    successes: Sequence[float]  # one for each agent's episode, as `success_of` gives it
    info: Sums
    final_info: Sums
    agent_returns: Sequence[tuple[str, float]] = ()  # of each agent's episode


class EpisodeTotals:
    """Adds up the steps of one episode. With several agents the return is the mean over their episodes."""

    def __init__(self) -> None:
        self.length = 0
        self._total, self._info, self._final_info = 0.0, InfoSums(), InfoSums()
        self._successes: list[float] = []

    def add(self, reward: float, info: Any, is_last: bool) -> None:
        self._total += float(reward)
        if not math.isfinite(self._total):
            raise StepError("a reward is NaN or infinite")
        self._info.add_each([info])
        if is_last:
            self._final_info.add_each([info])
            self._successes.append(success_of(info))

    def played(self, is_capped: bool, agent_returns: Sequence[tuple[str, float]] = ()) -> PlayedEpisode:
        sums = self._info.drain(), self._final_info.drain()
        return PlayedEpisode(
            self._total / max(len(self._successes), 1),
            self.length,
            is_capped,
            self._successes,
            *sums,
            agent_returns,
        )


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    capped_episodes: int  # cut off at `max_steps` by us, not ended by the environment
    max_steps: int
    is_cut: bool  # at a length that neither the user nor the environment chose, so the returns are not whole
    match: Match | None = None
    success_rate: float | None = None
    env_info: dict[str, float] = field(default_factory=dict)  # means over all steps
    env_final_info: dict[str, float] = field(default_factory=dict)  # over the last steps of episodes
    agent_returns: Sequence[tuple[str, float]] = ()
    mean_return_by_policy: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(played: Sequence[PlayedEpisode], limit: int, is_limit_chosen: bool) -> "Evaluation":
        """Adds in the episodes' order, so that rounding does not depend on who played which."""
        returns, lengths, capped = np.array([one[:3] for one in played]).T
        info, final_info = InfoSums(), InfoSums()
        for one in played:
            info.merge(one.info, False)
            final_info.merge(one.final_info, False)
        return Evaluation(
            *(float(returns.mean()), float(returns.std()), len(played), float(lengths.mean())),
            *(int(capped.sum()), limit, bool(capped.any() and not is_limit_chosen), None),
            success_rate([success for one in played for success in one.successes]),
            *drain_means(info, final_info),
            [pair for one in played for pair in one.agent_returns],
        )

    @staticmethod
    def of_match(match: Match, limit: int, is_limit_chosen: bool) -> "Evaluation":
        outcomes, lengths, capped = np.array(
            [(one.outcome, one.length, one.is_capped) for one in match.games]
        ).T
        return Evaluation(
            *(float(outcomes.mean()), float(outcomes.std()), len(outcomes), float(lengths.mean())),
            *(int(capped.sum()), limit, bool(capped.any() and not is_limit_chosen), match),
            agent_returns=[pair for one in match.games for pair in one.returns.items()],
        )

    def by_policy(self, agents: Mapping[str, Sequence[str]]) -> "Evaluation":
        """Adds the mean return of each policy, given its agents."""
        returns = {
            name: [one for agent, one in self.agent_returns if agent in own] for name, own in agents.items()
        }
        return replace(self, mean_return_by_policy={name: fmean(own) for name, own in returns.items() if own})

    def as_dict(self) -> dict[str, Any]:
        """What `eval --json` prints and `distrl.evaluate` returns."""
        result = {
            one.name: getattr(self, one.name)
            for one in fields(self)
            if one.name not in ("match", "agent_returns")
        }
        if self.is_cut or not self.mean_return_by_policy:
            del result["mean_return_by_policy"]
        if result.pop("is_cut"):
            result |= {"mean_return": None, "std_return": None}
            result |= {"mean_capped_return": self.mean_return, "std_capped_return": self.std_return}
        if (match := self.match) is None:
            return result
        tally, sides = (
            match.tally(),
            {name: match.tally(side)._asdict() for side, name in enumerate(match.sides)},
        )
        sides = sides if match.sides == SIDES else {"by_team": sides}
        return result | tally._asdict() | {"score": tally.score, "interval": list(tally.interval), **sides}
