"""`distrl train` and `distrl learner`."""

import contextlib
import logging
from typing import TYPE_CHECKING

import typer

import distrl
from distrl.cli.commands.configs import ConfigArguments
from distrl.cli.process import leave_cores_to_torch
from distrl.core.errors import InputError
from distrl.core.garbage import collections_paused
from distrl.core.printing import percent, significant

if TYPE_CHECKING:
    from distrl.config.sources import UserConfig
    from distrl.learner.distributed.rank_info import RankInfo
    from distrl.learner.outcome import Run

log = logging.getLogger(__name__)


def train(arguments: ConfigArguments = None) -> None:
    """Run the learner and its actors on this machine. Repeat the command to resume.

    Lists such as seed=0,1,2 or ppo.epochs=4,10 make a grid: one run for each combination.
    """
    _learn(arguments or [], local_actors=True)


def learner(arguments: ConfigArguments = None) -> None:
    """Run the learner alone. Actors connect to the address in `listen`."""
    _learn(arguments or [], local_actors=False)


def run_with_display(given: "UserConfig", local_actors: bool, rank_info: "RankInfo | None" = None) -> "Run":
    with collections_paused():
        from distrl.cli.progress import training_progress
        from distrl.learner.api import run_learner
        from distrl.learner.distributed.rank_info import SINGLE_RANK
        from distrl.learner.outcome import Interrupted

    rank_info, started = rank_info or SINGLE_RANK, distrl._IMPORTED_AT
    try:
        with contextlib.nullcontext() if rank_info.rank else training_progress() as display:
            return run_learner(
                given, local_actors=local_actors, started=started, display=display, rank_info=rank_info
            )
    except Interrupted as stopped:
        if not rank_info.rank:
            steps = f"{stopped.run.summary['env_steps']:,}"
            log.info("Stopped and saved at step %s in %s. %s", steps, stopped.run.dir, stopped.advice)
        raise typer.Exit(128 + stopped.signal) from None


def _learn(arguments: list[str], local_actors: bool) -> None:
    leave_cores_to_torch()
    with collections_paused():
        from distrl.config.grid import Grid, plan
        from distrl.learner.distributed.rank_info import RankInfo

    rank_info, planned = RankInfo.from_environment(), plan(arguments)
    if isinstance(planned, Grid):
        if not local_actors or rank_info.size > 1:
            raise InputError(
                f"A list of values makes a grid of {len(planned.cells)} runs, which only `distrl train` with "
                f"one learner can do. Give one value for each key, such as {planned.cells[0].label}."
            )
        from distrl.cli.grid import choose_grid_directory, train_grid

        raise typer.Exit(train_grid(choose_grid_directory(planned)))
    run = run_with_display(planned, local_actors, rank_info)
    if not rank_info.rank:
        print(_describe(run))


def _describe(run: "Run") -> str:
    summary = run.summary
    if not summary["env_steps"]:
        score = summary.get("eval_return", summary.get("eval_capped_return"))
        scored = "" if score is None else f", and the clone scores {significant(score)}"
        return (
            f"Cloned the demonstrations in {summary['wall_seconds']:.1f} s{scored}. The run is in {run.dir}"
        )
    score = (
        "no mean return, as some first episodes have not ended"
        if summary["mean_return"] is None
        else f"mean return {significant(summary['mean_return'])}"
    )
    if len(by_policy := summary.get("mean_return_by_policy", ())) > 1 and summary["mean_return"] is not None:
        each = (f"{name} {significant(one)}" for name, one in by_policy.items() if one is not None)
        score += f" ({', '.join(each)})"
    if "eval_score" in summary:
        rating = f"rating {summary['rating']:z,.0f} and " if "rating" in summary else ""
        score = f"{rating}score {summary['eval_score']:.2f} in the final evaluation"
    elif "eval_return" in summary:
        score += "," if summary["mean_return"] is None else " while exploring"
        score += f" and {significant(summary['eval_return'])} in the final evaluation"
    elif "eval_capped_return" in summary:
        score += (
            f", and {significant(summary['eval_capped_return'])} in the final evaluation's first "
            f"{summary['eval_max_steps']:,} steps"
        )
    if (rate := summary.get("eval_success_rate")) is not None:
        score += f". The final evaluation's success rate is {percent(rate)}"
    elif (rate := summary.get("success_rate")) is not None:
        score += f". The success rate in training is {percent(rate)}"
    return (
        f"Finished {summary['env_steps']:,} steps in {summary['wall_seconds']:.1f} s "
        f"({significant(summary['steps_per_second'], 2)} per second), {score}. The run is in {run.dir}"
    )
