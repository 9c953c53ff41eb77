"""`distrl eval` and `distrl play`."""

import json
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.terminal import results_only_on_stdout
from distrl.cli.threads import default_to_one_thread
from distrl.core.errors import InputError

log = logging.getLogger(__name__)

Simulations = Annotated[
    int | None,
    typer.Option(
        min=0, max=100_000, help="Of each search; 0 is the network alone. [default: as in training]"
    ),
]
Env = Annotated[
    str | None,
    typer.Option(metavar="ID|module:callable", help="In place of the run's own; it gets the run's env_args."),
]


def evaluate(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000)] = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Episode i is reset with seed + i.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    checkpoint: Annotated[str, typer.Option(metavar="latest|best")] = "latest",
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, help="Cap on an episode. [default: its time limit, or at least 10000]"),
    ] = None,
    simulations: Simulations = None,
    opponent: Annotated[
        str | None,
        typer.Option(metavar="random|rollout[:N]|PATH", help="In a game. [default: the run's eval_opponent]"),
    ] = None,
    opening: Annotated[
        int | None,
        typer.Option(min=0, help="Random moves that start a game. [default: 2 against a PATH, else 0]"),
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Add the episodes to this file, for `distrl ope`.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Film the episodes to this .mp4, .webm or .gif file.")
    ] = None,
    env: Env = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a run's policy over whole episodes, or in a game against an opponent."""
    default_to_one_thread()
    if video:  # pygame draws in memory, and would complain of a missing screen or sound card
        for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(name, "dummy")
    from distrl.agent.policy import load_checkpoint
    from distrl.cli import eval_text
    from distrl.evaluation import episodes as evaluation

    with (
        results_only_on_stdout(),
        evaluation.on_environment(load_checkpoint(run_dir, checkpoint), env) as stored,
    ):
        name, against = stored.config.env, opponent or stored.config.eval_opponent or "random"
        if stored.spaces.is_game:
            _require_fit_for_game(name, record, video)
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
    print(json.dumps(eval_text.as_fields(result)) if as_json else eval_text.as_text(result, stored, against))


def play(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    second: Annotated[bool, typer.Option("--second", help="Let the policy move first.")] = False,
    simulations: Simulations = None,
    env: Env = None,
) -> None:
    """Play a game against a run's policy."""
    default_to_one_thread()
    from distrl.agent.policy import load_checkpoint
    from distrl.cli.play import play
    from distrl.evaluation.episodes import on_environment

    with on_environment(load_checkpoint(run_dir, "latest"), env) as stored:
        play(stored, -1 if second else 1, simulations)


def _require_fit_for_game(name: str, record: Path | None, video: Path | None) -> None:
    if record:
        raise InputError(
            f"'{name}' is a game, where a policy's value depends on its opponent, so `distrl ope` could not "
            "use a recording. Leave out --record."
        )
    if video:
        raise InputError(
            f"'{name}' is a game, which is drawn as text. Leave out --video; `distrl play` shows the board."
        )
