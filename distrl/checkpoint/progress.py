"""How far a run has come."""

import math
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from distrl.core.fragment import Fragment
from distrl.core.returns import RECENT_EPISODES, RecentMeans
from distrl.core.schedule import advance

ENOUGH_EPISODES = RECENT_EPISODES // 2  # a mean of fewer may be luck
LEAST_CONFIRMING_EPISODES = 20
_STANDARD_ERRORS = 2

# A checksum shows only that a checkpoint is as its writer left it.
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, lt=1e300)]
_Return = Annotated[float, Field(ge=-1e300, lt=1e300)]


class EvaluatedReturn(BaseModel):
    """What one version of the policy scored without noise."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    version: _Count
    episodes: _Count
    mean: _Return
    standard_error: _Amount
    score: _Amount | None = None  # in a game
    max_steps: _Count = 0  # that an episode without a time limit was given
    is_cut: bool = False  # some episodes had not ended by then

    def is_cut_sooner_than(self, other: "EvaluatedReturn") -> bool:
        return self.is_cut and self.max_steps < other.max_steps

    def confirms(self, goal: float | None) -> bool:
        if goal is None or self.episodes < LEAST_CONFIRMING_EPISODES:
            return False
        if self.is_cut and self.mean <= 0:  # costs would go on adding up, whereas rewards can only help
            return False
        return reaches(self.mean - _STANDARD_ERRORS * self.standard_error, goal)

    def refutes(self, goal: float) -> bool:
        return not reaches(self.mean + _STANDARD_ERRORS * self.standard_error, goal)


class _Listed(BaseModel):
    """The last episodes, as formats 1 to 4 stored them."""

    model_config = ConfigDict(defer_build=True)

    recent_returns: tuple[_Return, ...] = ()
    recent_lengths: tuple[_Count, ...] = ()


class Progress(BaseModel):
    model_config = ConfigDict(defer_build=True)

    env_steps: _Count = 0
    updates: _Count = 0
    version: _Count = 0  # of the policy; each batch makes a new one
    episodes: _Count = 0
    starts: _Count = 0  # of a learner on this run; each start has its own seeds
    run_seconds: _Amount = 0.0
    schedule_progress: _Amount = 0.0
    mean_return: _Return | None = None
    mean_episode_length: _Amount | None = None
    recent_episodes: _Count = 0  # that these means are of
    evaluation: EvaluatedReturn | None = None  # the last that the run has waited for
    eval_max_steps: _Count = 0  # where evaluations cut an episode that has no time limit; it only grows
    # What the run was made from. Older formats do not say.
    code_digest: str | None = None
    data_digests: dict[str, str] | None = None  # of the files that its arguments name, by path
    origin_digest: str | None = None  # of the weights of `init_from`
    origin_steps: _Count = 0  # that those were trained on

    @model_validator(mode="before")
    @classmethod
    def _read_older_formats(cls, fields: Any) -> Any:
        """Formats 1 and 2 made one update a batch."""
        if not isinstance(fields, dict):
            return fields
        older = {"version": fields.get("updates", 0)}
        for listed, mean in (("recent_returns", "mean_return"), ("recent_lengths", "mean_episode_length")):
            if values := fields.get(listed):
                values = getattr(_Listed.model_validate({listed: values}), listed)
                older |= {mean: fmean(values), "recent_episodes": len(values)}
        return older | fields

    @property
    def own_evaluation(self) -> EvaluatedReturn | None:
        """That of this very version."""
        return self.evaluation if self.evaluation and self.evaluation.version == self.version else None

    def reached(self, stop_return: float | None) -> bool:
        return self.own_evaluation is not None and self.own_evaluation.confirms(stop_return)

    def add(self, batch: Fragment, total_steps: int, updates: int = 1) -> None:
        self.schedule_progress = advance(self.schedule_progress, batch.steps, total_steps - self.env_steps)
        self.env_steps += batch.steps
        self.updates += updates
        self.version += 1
        self.episodes += len(batch["episode_return"])

    def note_recent(self, recent: RecentMeans | None) -> None:
        """After a resume, or with new actors, the old means stand until the new are of enough episodes."""
        if recent and (recent.is_full or recent.episodes >= min(self.recent_episodes, ENOUGH_EPISODES)):
            self.mean_return, self.mean_episode_length, self.recent_episodes, _ = recent


def reaches(value: float, goal: float) -> bool:
    """A mean of returns that all equal the goal may round to just below it."""
    return value >= goal or math.isclose(value, goal)
