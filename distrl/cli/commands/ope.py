"""`distrl ope`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.terminal import results_only_on_stdout
from distrl.cli.threads import default_to_one_thread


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
    folds: Annotated[int, typer.Option(help="Of the cross-fitting.")] = 5,
    greedy: Annotated[bool, typer.Option("--greedy", help="Judge the noise-free policy.")] = False,
    model: Annotated[str, typer.Option(metavar="fqe|regression|MODULE:CLASS", help="The Q model.")] = "fqe",
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=YOURS", help="A table's name for a column, such as reward=r."),
    ] = None,
    skip_unfinished: Annotated[
        bool, typer.Option("--skip-unfinished", help="Leave out episodes that have no end.")
    ] = False,
    checkpoint: Annotated[str, typer.Option(metavar="latest|best")] = "latest",
    per_episode: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write each episode's values.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the folds, the fit and the intervals.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Estimate a policy's value from logged episodes."""
    default_to_one_thread()
    from distrl.cli.ope import flags, text
    from distrl.cli.ope.per_episode import require_new, write_episodes
    from distrl.cli.stages import shown_stages
    from distrl.ope.api import Options, find_candidate, hear

    dataset, names = flags.dataset_and_estimators(words, estimator or ())
    columns = flags.column_names(column or ())
    if per_episode:
        require_new(per_episode)
    with results_only_on_stdout(), shown_stages() as stages:
        options = Options(names, gamma, folds, greedy, model, columns, skip_unfinished, seed=seed)
        judgements = hear(
            dataset, {name: find_candidate(name, checkpoint) for name in policy}, options, stages
        )
    summaries = [one.summary for one in judgements]
    if as_json:
        print(json.dumps(text.ranked(summaries) if len(summaries) > 1 else summaries[0]))
        text.warn(summaries)
    else:
        print(text.as_text(summaries), flush=True)
    if per_episode:
        write_episodes(per_episode, judgements)
