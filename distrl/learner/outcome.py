"""The ways in which a learner ends, and its summary."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.checkpoint.progress import Progress
from distrl.core.errors import RunError


@dataclass(frozen=True)
class Run:
    """A run's directory, and the contents of its summary.json."""

    dir: Path
    summary: dict[str, Any]


class Interrupted(Exception):
    """A signal stopped the run, which is saved."""

    def __init__(self, signal: int, run: Run, resuming_command: str) -> None:
        self.signal = signal
        self.run = run
        self.advice = f"To resume, use {resuming_command}."


class ActorsLost(RunError):
    """Too few local actors are left. `cause` is the first error that one reported, already logged."""

    def __init__(self, message: str, cause: str | None) -> None:
        super().__init__(message)
        self.cause = cause


def summarize(
    status: str, progress: Progress, started: float, steps_per_second: float | None
) -> dict[str, Any]:
    evaluated = {}
    if found := progress.own_evaluation:
        cut = {"eval_capped_return": found.mean, "eval_max_steps": found.max_steps}
        evaluated = cut if found.is_cut else {"eval_return": found.mean}
        evaluated |= {} if found.score is None else {"eval_score": found.score}
    return {
        "status": status,
        "env_steps": progress.env_steps,
        "updates": progress.updates,
        "episodes": progress.episodes,
        "mean_return": progress.mean_return,
        "wall_seconds": time.monotonic() - started,
        "steps_per_second": steps_per_second or 0.0,
        **evaluated,
    }
