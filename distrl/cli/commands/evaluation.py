"""`distrl eval`."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distrl.cli.process import default_to_one_thread, results_only_on_stdout
from distrl.core.errors import InputError
from distrl.core.printing import significant

if TYPE_CHECKING:
    from distrl.checkpoint.file import Checkpoint
    from distrl.evaluation.episodes import Evaluation

log = logging.getLogger(__name__)

_SIDES = ("first", "second")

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
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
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
            metavar="random|rollout[:N]|PATH",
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
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Evaluate a run's policy over whole episodes, or in a game against an opponent."""
    default_to_one_thread()
    if video:  # pygame draws in memory, and would complain of a missing screen or sound card
        for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(name, "dummy")
    from distrl.agent.policy import load_checkpoint
    from distrl.evaluation import episodes as evaluation

    with (
        results_only_on_stdout(),
        evaluation.on_environment(load_checkpoint(run_dir, checkpoint), env) as stored,
    ):
        name, against = stored.config.env, opponent or stored.config.eval_opponent or "random"
        if stored.spaces.is_game:
            _refuse_files_for_a_game(name, record, video)
            options = {"simulations": simulations, "stochastic": stochastic, "opening": opening}
            result = evaluation.evaluate_game(stored, against, episodes, seed, max_steps, **options)
        elif opponent is not None or opening is not None:
            raise InputError(f"'{name}' is not a game of two players. Leave out --opponent and --opening.")
        else:
            record, video = (path and Path(os.path.expanduser(path)) for path in (record, video))
            result = evaluation.evaluate(
                stored,
                episodes,
                seed,
                stochastic,
                max_steps,
                simulations=simulations,
                record=record,
                video=video,
            )
    if video:
        log.info("The video is in %s.", video)
    if result.capped_episodes and (result.match or not result.is_cut):
        log.warning(
            "%d of %d episodes had not ended and were capped at %d steps. --max-steps changes the cap.",
            *(result.capped_episodes, episodes, result.max_steps),
        )
    print(json.dumps(_json_fields(result)) if as_json else _describe(result, stored, against))


def _refuse_files_for_a_game(name: str, record: Path | None, video: Path | None) -> None:
    if record:
        raise InputError(
            f"'{name}' is a game, where a policy's value depends on its opponent, so `distrl ope` could not "
            "use a recording. Leave out --record."
        )
    if video:
        raise InputError(
            f"'{name}' is a game, which is drawn as text. Leave out --video; `distrl play` shows the board."
        )


def _json_fields(result: "Evaluation") -> dict[str, Any]:
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    del fields["match"]
    if fields.pop("is_cut"):
        fields |= {"mean_return": None, "std_return": None}
        fields |= {"mean_capped_return": result.mean_return, "std_capped_return": result.std_return}
    if (match := result.match) is None:
        return fields
    tally, sides = match.tally(), {name: match.tally(side)._asdict() for side, name in enumerate(_SIDES)}
    return fields | tally._asdict() | {"score": tally.score, "interval": tally.interval, **sides}


def _describe(result: "Evaluation", stored: "Checkpoint", opponent: str) -> str:
    played = f"{stored.config.env}, with the policy of step {stored.progress.env_steps:,}"
    if result.match is None:
        mean, std = significant(result.mean_return), significant(result.std_return, like=result.mean_return)
        if result.is_cut:
            return (
                f"No whole return: {result.capped_episodes} of {result.episodes} episodes of {played}, had "
                f"not ended after {result.max_steps:,} steps. The mean up to there is {mean} (std {std}). "
                "--max-steps chooses the length."
            )
        return f"Mean return {mean} (std {std}) over {result.episodes} episodes of {played}."
    tally = result.match.tally()
    low, high = tally.interval
    return "\n".join(
        [
            f"Against {opponent}: {tally} in {tally.games} games of {played}.",
            *(f"Moving {name}: {result.match.tally(side)}." for side, name in enumerate(_SIDES)),
            f"Score {tally.score:.3f} (95% interval {low:.3f} to {high:.3f}), counting a draw as half a win.",
        ]
    )
