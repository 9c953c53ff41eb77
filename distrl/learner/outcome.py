"""How a run ends: when it is over, what it returns or raises, and its summary."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config
from distrl.core.errors import RunError
from distrl.telemetry.notebook import run_table


@dataclass(frozen=True)
class Run:
    """The result of `distrl.train`: where the run is stored, and how it ended.

    Attributes:
        dir: The run's directory, which `distrl.load_policy` and `distrl eval` take. If the directory was
            moved during training, this is its new path.
        summary: The contents of the run's `summary.json`. Its `status` is `"finished"` if the run reached
            `steps` or `stop_return`, and `"stopped"` if the callback ended it. It also has `env_steps`,
            `updates`, `episodes`, `mean_return`, `success_rate`, `wall_seconds` and `steps_per_second`, and
            `eval_return` if the final policy was evaluated on whole episodes. With several agents it has
            `mean_return_by_policy`, and after self-play `rating`. `changes` lists any keys that were changed
            when the run resumed.

    Examples:
        ```python
        run = distrl.train(env="CartPole-v1", steps=20_000)
        print(run.summary["status"], run.summary["mean_return"])
        policy = distrl.load_policy(run.dir)
        ```
    """

    dir: Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.dir)

    def _repr_html_(self) -> str:
        return run_table(self.dir, str(self.summary.get("status")), self.summary)["text/html"]


class Interrupted(Exception):
    """A signal stopped the run, which is saved."""

    def __init__(self, signal: int, run: Run, resuming_command: str) -> None:
        self.signal, self.run = signal, run
        self.advice = f"To resume, use {resuming_command}."


class ActorsLost(RunError):
    """Too few actors are left. `cause` is the first error that one reported, already logged."""

    def __init__(self, message: str, cause: str | None) -> None:
        super().__init__(message)
        self.cause = cause


def is_over(config: Config, progress: Progress) -> bool:
    return progress.env_steps >= config.steps or progress.reached(config.stop_return)


def is_finished(config: Config, progress: Progress) -> bool:
    """A run that is over before its first update has failed instead."""
    return is_over(config, progress) and progress.updates > 0


def summarize(status: str, progress: Progress, started: float, steps_per_second: float) -> dict[str, Any]:
    evaluated = {}
    if found := progress.current_evaluation:
        cut = {"eval_capped_return": found.mean, "eval_max_steps": found.max_steps}
        evaluated = cut if found.is_cut else {"eval_return": found.mean}
        evaluated |= {} if found.score is None else {"eval_score": found.score}
        evaluated |= {} if found.success_rate is None else {"eval_success_rate": found.success_rate}
    return {
        "status": status,
        "env_steps": progress.env_steps,
        "updates": progress.updates,
        "episodes": progress.episodes,
        "mean_return": progress.mean_return,
        "success_rate": progress.success_rate,
        **(
            {"mean_return_by_policy": progress.mean_return_by_policy}
            if progress.mean_return_by_policy
            else {}
        ),
        **({} if progress.rating is None else {"rating": progress.rating}),
        "wall_seconds": time.monotonic() - started,
        "steps_per_second": steps_per_second,
        **evaluated,
        **({"changes": [one.model_dump() for one in progress.changes]} if progress.changes else {}),
    }
