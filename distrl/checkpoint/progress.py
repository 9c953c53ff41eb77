"""A run's counters, mean return and last evaluation, as a checkpoint stores them."""

import math
from statistics import fmean
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from distrl.checkpoint.call_history import NO_CALLS, CallHistory
from distrl.core.episode_stats import RECENT_EPISODES, RecentMeans
from distrl.core.fragment import Fragment
from distrl.core.settings import advance

ENOUGH_EPISODES = RECENT_EPISODES // 2  # a mean of fewer may be luck
MIN_CONFIRMING_EPISODES = 20
_STANDARD_ERRORS = 2

# These are bounded, because a checkpoint with a correct checksum may still have absurd values.
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, lt=1e300)]
_Return = Annotated[float, Field(ge=-1e300, lt=1e300)]


class EvaluatedReturn(BaseModel):
    """The result of evaluating one version of the policy without noise."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    version: _Count
    episodes: _Count
    mean: _Return
    standard_error: _Amount
    score: _Amount | None = None  # in a game
    success_rate: _Amount | None = None
    max_steps: _Count = 0  # where an episode without a time limit was cut
    is_cut: bool = False  # some episodes had not ended by then

    def is_cut_sooner_than(self, other: "EvaluatedReturn") -> bool:
        return self.is_cut and self.max_steps < other.max_steps

    def confirms(self, goal: float | None) -> bool:
        """Whether the mean of enough episodes is at least two standard errors above `goal`."""
        if goal is None or self.episodes < MIN_CONFIRMING_EPISODES:
            return False
        if self.is_cut and self.mean <= 0:  # costs would go on adding up, whereas rewards can only help
            return False
        return reaches(self.mean - _STANDARD_ERRORS * self.standard_error, goal)

    def refutes(self, goal: float) -> bool:
        return not reaches(self.mean + _STANDARD_ERRORS * self.standard_error, goal)


class KeyChange(BaseModel):
    """A config key that was given another value when the run resumed."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    step: _Count
    key: str
    old: JsonValue
    new: JsonValue


class Format4Episodes(BaseModel):
    """The last episodes, which checkpoint format 4 listed in its progress."""

    model_config = ConfigDict(defer_build=True, title="progress")

    recent_returns: tuple[_Return, ...] = ()
    recent_lengths: tuple[_Count, ...] = ()

    def means(self) -> dict[str, float | None]:
        """The fields of `Progress` that have replaced these lists."""
        returns, lengths = self.recent_returns, self.recent_lengths
        return {
            "mean_return": fmean(returns) if returns else None,
            "mean_episode_length": fmean(lengths) if lengths else None,
            "recent_episodes": len(returns),
        }


class Progress(BaseModel):
    model_config = ConfigDict(defer_build=True)

    env_steps: _Count = 0
    updates: _Count = 0
    version: _Count = 0  # of the policy; each batch makes a new one
    episodes: _Count = 0
    starts: _Count = 0  # how often a learner has started on this run; each start has its own seeds
    run_seconds: _Amount = 0.0
    schedule_progress: _Amount = 0.0
    mean_return: _Return | None = None
    mean_episode_length: _Amount | None = None
    success_rate: _Amount | None = None
    mean_return_by_policy: dict[str, _Return | None] = {}  # copies share it, so it is only ever replaced
    rating: _Return | None = None  # in self-play
    recent_episodes: _Count = 0  # how many episodes these means cover
    evaluation: EvaluatedReturn | None = None  # the last that the run has waited for
    eval_max_steps: _Count = 0  # where evaluations cut an episode that has no time limit; it only grows
    # What the run was made from. Format 4 does not store this.
    code_digest: str | None = None
    data_digests: dict[str, str] | None = None  # of the files that its arguments name, by path
    origin_digest: str | None = None  # of the weights of `init_from`
    origin_steps: _Count = 0  # that those were trained on
    demonstrations_digest: str | None = None
    changes: tuple[KeyChange, ...] = ()  # oldest first
    calls: CallHistory = NO_CALLS  # of the environments' methods
    measured_calls: _Count = 0  # how many of them came before all the episodes that the means cover
    working_calls: _Count = 0  # how many of them the actors have ended an episode after

    @property
    def current_evaluation(self) -> EvaluatedReturn | None:
        """The evaluation of the current version of the policy, if it has one."""
        return self.evaluation if self.evaluation and self.evaluation.version == self.version else None

    def reached(self, stop_return: float | None) -> bool:
        return self.current_evaluation is not None and self.current_evaluation.confirms(stop_return)

    def add(self, batch: Fragment, total_steps: int, updates: int = 1) -> None:
        self.schedule_progress = advance(self.schedule_progress, batch.steps, total_steps - self.env_steps)
        self.env_steps += batch.steps
        self.updates += updates
        self.version += 1
        self.episodes += len(batch["episode_return"])

    def note_call(self, calls: CallHistory) -> None:
        """The task may be another one now, on which the policy has no evaluation."""
        self.calls, self.evaluation = calls, None

    def note_recent(self, recent: RecentMeans | None) -> None:
        """After a resume, or with new actors, keeps the old means until the new cover enough episodes."""
        if recent and (recent.is_full or recent.episodes >= min(self.recent_episodes, ENOUGH_EPISODES)):
            self.mean_return, self.mean_episode_length, self.recent_episodes, _, rate = recent
            if rate is not None or self.success_rate is not None:  # some environments report only a success
                self.success_rate = rate or 0.0
            if len(self.mean_return_by_policy) == 1:
                self.mean_return_by_policy = dict.fromkeys(self.mean_return_by_policy, self.mean_return)


def reaches(value: float, goal: float) -> bool:
    """A mean of returns that all equal the goal may round to just below it."""
    return value >= goal or math.isclose(value, goal)
