"""The command `distrl ope`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.commands.evaluation import CheckpointName
from distrl.cli.process import default_to_one_thread, results_only_on_stdout
from distrl.core.errors import InputError


def ope(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="DATASET", help="A recording, a table (CSV, Parquet, JSON lines) or Minari's."
        ),
    ],
    policy: Annotated[
        list[str], typer.Option(metavar="RUN_DIR", help="A run or a checkpoint file. Several give a ranking.")
    ],
    estimator: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME ...", help="Among dm, is, wis, dr and wdr. [default: all]"),
    ] = None,
    gamma: Annotated[float | None, typer.Option(help="The discount. [default: the run's]")] = None,
    folds: Annotated[int, typer.Option(help="For cross-fitting the Q model.")] = 5,
    greedy: Annotated[bool, typer.Option("--greedy", help="Use the noise-free policy.")] = False,
    model: Annotated[str, typer.Option(metavar="fqe|regression|MODULE:CLASS", help="The Q model.")] = "fqe",
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=YOURS", help="A table's name for a column, such as reward=r."),
    ] = None,
    skip_unfinished: Annotated[
        bool, typer.Option("--skip-unfinished", help="Leave out episodes that have no end.")
    ] = False,
    checkpoint: CheckpointName = "latest",
    per_episode: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write each episode's values.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the folds, the fit and the intervals.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Estimate a policy's value from logged episodes."""
    default_to_one_thread()
    from distrl.cli import ope_output
    from distrl.cli.progress import stage_progress
    from distrl.ope.api import OPEOptions, estimate_policies

    dataset, names = _dataset_and_estimators(words, estimator or ())
    columns = _column_names(column or ())
    if per_episode:
        ope_output.require_new(per_episode)
    options = OPEOptions(names, gamma, folds, greedy, model, columns, skip_unfinished, seed)
    with results_only_on_stdout(), stage_progress() as stages:
        results = estimate_policies(dataset, {name: name for name in policy}, options, checkpoint, stages)
    summaries = [result.summary for result in results]
    if as_json:
        ope_output.print_json(summaries)
    else:
        print(ope_output.as_text(summaries), flush=True)
    if per_episode:
        ope_output.write_episodes(per_episode, results)


def _dataset_and_estimators(words: Sequence[str], flagged: Sequence[str]) -> tuple[str, Sequence[str]]:
    """A flag takes one value, so the rest of `--estimator dm dr` arrive among the arguments."""
    from distrl.ope.estimators import ESTIMATORS

    others = [word for word in words if not (flagged and word.lower() in ESTIMATORS)] or [words[0]]
    if len(others) > 1:
        raise InputError(
            f"Both '{others[0]}' and '{others[1]}' stand where the dataset does. Give one, with --policy "
            f"before each policy, and estimators among {', '.join(ESTIMATORS)}."
        )
    names = [name for one in (*flagged, *words) if one is not others[0] for name in one.split(",")]
    return others[0], names or ESTIMATORS


def _column_names(flags: Sequence[str]) -> dict[str, str]:
    pairs = [flag.partition("=") for flag in flags]
    for flag, (ours, _, theirs) in zip(flags, pairs, strict=True):
        if not (ours and theirs):
            raise InputError(f"--column is '{flag}', but should be our name and yours, such as reward=r.")
    return {ours.strip().lower(): theirs for ours, _, theirs in pairs}
