"""`distrl eval`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distrl.cli.process import default_to_one_thread, results_only_on_stdout
from distrl.core.errors import InputError
from distrl.core.printing import printable, significant

if TYPE_CHECKING:
    from distrl.checkpoint.file import Checkpoint
    from distrl.evaluation.result import Evaluation

_SHOWN_INFO = 8  # names

Simulations = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=100_000,
        help="Simulations in each search; 0 uses the network alone. [default: as in training]",
    ),
]
CheckpointName = Annotated[
    str,
    typer.Option(metavar="latest|best|NAME|STEP|FILE", help="Also a saved name, a kept step or a file."),
]
Env = Annotated[
    str | None,
    typer.Option(metavar="ID|module:callable", help="Use this environment, with the run's env_args."),
]


def evaluate(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run, or a checkpoint's file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value ...]", help="Other env_args.NAME=VALUE, or wrappers=[...]."),
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many episodes to play.")] = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Episode i is reset with seed + i.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    checkpoint: CheckpointName = "latest",
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, help="Cap on an episode's steps. [default: its time limit, or at least 10000]"),
    ] = None,
    simulations: Simulations = None,
    opponent: Annotated[
        str | None,
        typer.Option(
            metavar="random|rollout[:N]|PATH[:NAME]|module:function",
            help="The opponent in a game. [default: the run's eval_opponent]",
        ),
    ] = None,
    opening: Annotated[
        int | None,
        typer.Option(min=0, help="Random moves that start a game. [default: 2 against a PATH, else 0]"),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Add the episodes to this file, for `distrl ope`.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Save a video as this .mp4, .webm or .gif file.")
    ] = None,
    env: Env = None,
    workers: Annotated[
        int, typer.Option(min=0, max=256, help="Processes that share the episodes, for a slow environment.")
    ] = 0,
    num_envs: Annotated[
        int | None,
        typer.Option(min=1, help="The most environments that a process opens. [default: as in training]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Evaluate a run's policy over whole episodes, or in a game against an opponent."""
    default_to_one_thread()
    if video:  # pygame draws in memory, and would complain of a missing screen or sound card
        for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(name, "dummy")
    from distrl.agent.policy import load_checkpoint
    from distrl.evaluation.api import EvalOptions, opponent_of, run_evaluation

    keys = _environment_keys(overrides or ())
    options = EvalOptions(
        env=keys.get("env", env),
        env_args=keys.get("env_args"),
        wrappers=keys.get("wrappers"),
        episodes=episodes,
        seed=seed,
        stochastic=stochastic,
        max_steps=max_steps,
        workers=workers,
        num_envs=num_envs,
        simulations=simulations,
        opponent=opponent,
        opening=opening,
        record=record,
        video=video,
    )
    with results_only_on_stdout():
        result, stored = run_evaluation(load_checkpoint(run_dir, checkpoint), options)
    print(
        json.dumps(result.as_dict())
        if as_json
        else _describe(result, stored, str(opponent_of(stored, options)))
    )


def _environment_keys(overrides: Sequence[str]) -> dict[str, Any]:
    from distrl.config.sources import from_command_line

    for override in overrides:
        key, equals, _ = override.partition("=")
        if not equals or key.partition(".")[0] not in ("env", "env_args", "wrappers"):
            raise InputError(
                f"'{override}' is not a key of the environment. Give env_args.NAME=VALUE or wrappers=[...], "
                "and see `distrl eval --help` for the options."
            )
    return from_command_line(overrides).keys


def _describe(result: "Evaluation", stored: "Checkpoint", opponent: str) -> str:
    from distrl.evaluation.match import SIDES

    played = f"{stored.config.env}, with the policy of step {stored.progress.env_steps:,}"
    if result.match is None:
        mean, std = significant(result.mean_return), significant(result.std_return, like=result.mean_return)
        if result.is_cut:
            return (
                f"No whole return: {result.capped_episodes} of {result.episodes} episodes of {played}, had "
                f"not ended after {result.max_steps:,} steps. The mean up to there is {mean} (std {std}). "
                f"--max-steps chooses the length.{_info_lines(result)}"
            )
        played += ", on every side" * stored.config.self_play
        summary = f"Mean return {mean} (std {std}) over {result.episodes} episodes of {played}."
        return summary + _info_lines(result)
    tally = result.match.tally()
    low, high = tally.interval
    verb = "Moving" if result.match.sides == SIDES else "As"
    mean = significant(result.mean_return)
    error = significant(result.std_return / max(result.episodes - 1, 1) ** 0.5, 2)
    return "\n".join(
        [
            f"Against {opponent}: {tally} in {tally.games} games of {played}.",
            *(
                f"{verb} {printable(name)}: {result.match.tally(side)}."
                for side, name in enumerate(result.match.sides)
            ),
            *[f"Mean return {mean} (standard error {error})."] * (not stored.spaces.is_game),
            f"Score {tally.score:.3f} (95% interval {low:.3f} to {high:.3f}), counting a draw as half a win.",
        ]
    )


def _info_lines(result: "Evaluation") -> str:
    lines = [] if result.success_rate is None else [f"Success rate {result.success_rate:.1%}."]
    if len(by_policy := result.mean_return_by_policy) > 1:
        lines.append(
            f"By policy: {', '.join(f'{name} {significant(one)}' for name, one in by_policy.items())}."
        )
    for title, means in (("at an episode's end", result.env_final_info), ("over all steps", result.env_info)):
        shown = [f"{name} {significant(mean)}" for name, mean in means.items() if name != "is_success"]
        if shown:
            more = f", and {len(shown) - _SHOWN_INFO} more in --json" * (len(shown) > _SHOWN_INFO)
            lines.append(f"Mean info {title}: {', '.join(shown[:_SHOWN_INFO])}{more}.")
    return "".join(f"\n{line}" for line in lines)
