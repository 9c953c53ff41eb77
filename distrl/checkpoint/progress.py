"""How far a run has come."""

from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from distrl.core.fragment import Fragment
from distrl.core.schedule import advance

RECENT_EPISODES = 100

# A checksum shows only that a checkpoint is as its writer left it.
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Amount = Annotated[float, Field(ge=0, lt=1e300)]
_Return = Annotated[float, Field(ge=-1e300, lt=1e300)]


class Progress(BaseModel):
    model_config = ConfigDict(defer_build=True)

    env_steps: _Count = 0
    updates: _Count = 0
    version: _Count = 0  # of the policy; each batch makes a new one
    episodes: _Count = 0
    starts: _Count = 0  # of a learner on this run; each start has its own seeds
    run_seconds: _Amount = 0.0
    schedule_progress: _Amount = 0.0
    recent_returns: tuple[_Return, ...] = ()
    recent_lengths: tuple[_Count, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_one_update_a_batch(cls, fields: Any) -> Any:
        """Checkpoint formats 1 and 2 had no other kind."""
        return {"version": fields.get("updates", 0), **fields} if isinstance(fields, dict) else fields

    @property
    def mean_return(self) -> float | None:
        return fmean(self.recent_returns) if self.recent_returns else None

    @property
    def mean_episode_length(self) -> float | None:
        return fmean(self.recent_lengths) if self.recent_lengths else None

    def reached(self, stop_return: float | None) -> bool:
        if stop_return is None or len(self.recent_returns) < RECENT_EPISODES:
            return False
        return fmean(self.recent_returns) >= stop_return

    def add(self, batch: Fragment, total_steps: int, updates: int = 1) -> None:
        self.schedule_progress = advance(self.schedule_progress, batch.steps, total_steps - self.env_steps)
        self.env_steps += batch.steps
        self.updates += updates
        self.version += 1
        self.episodes += len(batch["episode_return"])
        self.recent_returns = (*self.recent_returns, *batch["episode_return"].tolist())[-RECENT_EPISODES:]
        self.recent_lengths = (*self.recent_lengths, *batch["episode_length"].tolist())[-RECENT_EPISODES:]
