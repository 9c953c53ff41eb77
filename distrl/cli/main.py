"""The commands. Each imports what it needs when it runs, so that `--help` and mistakes answer at once."""

import contextlib
import dataclasses
import gc
import json
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import distrl
from distrl.cli.terminal import log_to_stderr, results_only_on_stdout
from distrl.core.errors import DistrlError, InputError
from distrl.core.processes import THREAD_VARIABLES

if TYPE_CHECKING:
    from distrl.runtime.config.sources import Given
    from distrl.runtime.place import Place
    from distrl.runtime.training import Run

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Actor-learner reinforcement learning. Start with: distrl train env=CartPole-v1",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]", help="A YAML file or a preset, and keys that override it."
    ),
]

Simulations = Annotated[
    int | None,
    typer.Option(
        min=0, max=100_000, help="Of each search; 0 is the network alone. [default: as in training]"
    ),
]


@app.command()
def train(arguments: ConfigArguments = None) -> None:
    """Run the learner and its actors on this machine. The same command resumes."""
    _learn(arguments or [], local_actors=True)


@app.command()
def learner(arguments: ConfigArguments = None) -> None:
    """Run the learner alone. Actors connect to `listen`."""
    _learn(arguments or [], local_actors=False)


@app.command()
def actor(
    learner: Annotated[str, typer.Option(metavar="tcp://HOST:PORT", help="Where the learner listens.")],
    keys: Annotated[str | None, typer.Option(metavar="DIR", help="From `distrl keygen`.")] = None,
    patience: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="Give up after this long with no learner. [default: never]"
        ),
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Run this many, and replace those that crash.")
    ] = None,
    metrics_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    metrics_host: Annotated[str, typer.Option(help="The address that serves /metrics.")] = "127.0.0.1",
) -> None:
    """Run an actor. The config comes from the learner."""
    _default_to_one_thread()
    from distrl.runtime.actor import run_actor
    from distrl.runtime.launcher import ActorOptions, run_group
    from distrl.runtime.signals import Terminated, raise_on_sigterm
    from distrl.transport.address import Address
    from distrl.transport.keys import ActorKeys

    try:
        address = Address.parse(learner)
        if address.port == 0 or not (address.host[0].isalnum() or address.is_ipv6):
            raise ValueError("should name the learner's host and port")
    except ValueError as error:
        raise InputError(f"--learner is '{learner}', but {error}.") from None
    if keys is not None:
        keys = str(ActorKeys.read(keys).directory)
    options = ActorOptions(learner, keys, metrics_host, metrics_port, patience)
    raise_on_sigterm()
    try:
        if count:
            raise typer.Exit(run_group(count, options))
        run_actor(options)
    except Terminated as stopped:
        raise typer.Exit(stopped.exit_status) from None


@app.command()
def keygen(
    directory: Annotated[str, typer.Argument(metavar="[DIR]")] = "keys",
    actor_of: Annotated[
        str | None,
        typer.Option(metavar="LEARNER_DIR", help="Make one more actor key, and admit it to these keys."),
    ] = None,
) -> None:
    """Make the keys with which a learner and its actors know each other."""
    from distrl.transport import keys

    if actor_of is None:
        keys.generate(directory)
        print(
            f"The keys are in {directory}. Start the learner with keys={directory}. Actors need only "
            f"{keys.ACTOR_SECRET} and {keys.LEARNER_PUBLIC}, in a directory that they get with --keys."
        )
    else:
        keys.generate_actor(directory, actor_of)
        print(f"The learner with keys={actor_of} now admits actors with --keys {directory}.")


@app.command()
def status(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[RUN_DIR | HOST:PORT]", help="[default: the live runs under ./runs]"),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to watch.")] = 2.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how a run is doing, and whether actors, learner or network hold it back."""
    from distrl.cli.status import show

    show(target, seconds, as_json)


@app.command("eval")
def evaluate(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000)] = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Episode i is reset with seed + i.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    checkpoint: Annotated[str, typer.Option(metavar="latest|best")] = "latest",
    max_steps: Annotated[
        int | None, typer.Option(min=1, help="Cap on an episode. [default: its time limit, or 10000]")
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
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a run's policy over whole episodes, or in a game against an opponent."""
    _default_to_one_thread()
    from distrl.cli import verdict
    from distrl.runtime import evaluation
    from distrl.runtime.policy import load_checkpoint

    with results_only_on_stdout():
        stored = load_checkpoint(run_dir, checkpoint)
        against = opponent or stored.config.eval_opponent or "random"
        if stored.spaces.is_game and not record:
            options = {"simulations": simulations, "stochastic": stochastic, "opening": opening}
            result = evaluation.evaluate_game(stored, against, episodes, seed, max_steps, **options)
        elif not stored.spaces.is_game and (opponent is not None or opening is not None):
            raise InputError(
                f"'{stored.config.env}' is not a game of two players. Leave out --opponent and --opening."
            )
        else:
            result = evaluation.evaluate(
                stored,
                episodes,
                seed,
                stochastic,
                max_steps,
                simulations=simulations,
                record=record and record.expanduser(),
            )
    if result.capped_episodes:
        log.warning(
            "%d of %d episodes had not ended and were capped at %d steps. --max-steps changes the cap.",
            *(result.capped_episodes, episodes, result.max_steps),
        )
    print(json.dumps(verdict.as_fields(result)) if as_json else verdict.as_text(result, stored, against))


@app.command()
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
    _default_to_one_thread()
    from distrl.cli import ope as report
    from distrl.cli.stages import shown_stages
    from distrl.runtime.judging.hearing import Options, find_candidate, hear

    dataset, names = report.dataset_and_estimators(words, estimator or ())
    columns = report.column_names(column or ())
    if per_episode:
        report.require_writable(per_episode)
    with results_only_on_stdout(), shown_stages() as stages:
        options = Options(names, gamma, folds, greedy, model, columns, skip_unfinished, seed=seed)
        judgements = hear(
            dataset, {name: find_candidate(name, checkpoint) for name in policy}, options, stages
        )
    summaries = [one.summary for one in judgements]
    if as_json:
        print(json.dumps(report.ranked(summaries) if len(summaries) > 1 else summaries[0]))
    else:
        print(report.as_text(summaries), flush=True)
    report.warn(summaries)
    if per_episode:
        report.write_episodes(per_episode, judgements)


@app.command()
def play(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    second: Annotated[bool, typer.Option("--second", help="Let the policy move first.")] = False,
    simulations: Simulations = None,
) -> None:
    """Play a game against a run's policy."""
    _default_to_one_thread()
    from distrl.cli.play import play
    from distrl.runtime.policy import load_checkpoint

    play(load_checkpoint(run_dir, "latest"), -1 if second else 1, simulations)


@app.command()
def capacity(
    channel: Annotated[str, typer.Argument(metavar="CHANNEL", help="trapdoor, ising, or a YAML file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value ...]", help="alphabet=N for a built-in channel, and config keys."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the beliefs and the policy: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train on a channel with feedback, and print the rate that the policy achieves."""
    _leave_cores_to_torch()
    from distrl.capacity.plot import plot_policy, require_plottable
    from distrl.capacity.rate import measure_rate
    from distrl.capacity.request import channel_config
    from distrl.runtime.policy import load_checkpoint

    given = channel_config(channel, overrides or [])
    if plot:
        require_plottable(plot)
    with results_only_on_stdout():
        run = _run_learner(given, local_actors=True)
        log.info("Measuring the rate of the noise-free policy.")
        stored = load_checkpoint(run.dir, "latest")
        rate = measure_rate(stored)
    if as_json:
        print(json.dumps(dataclasses.asdict(rate) | {"run_dir": str(run.dir)}))
    else:
        print(
            f"Rate {rate.rate_bits:.6f} bits per use (standard error {rate.std_error:.6f}), a lower bound on "
            f"the feedback capacity. The run is in {run.dir}"
        )
    if plot:
        plot_policy(stored, rate, plot)


@app.command()
def check(arguments: ConfigArguments = None) -> None:
    """Validate a config, try its environment, and print the resolved config."""
    from distrl.runtime.config import yaml_text
    from distrl.runtime.config.sources import from_command_line
    from distrl.runtime.rehearsal import rehearse

    with results_only_on_stdout():
        config, parts = rehearse(from_command_line(arguments or []))
    print(yaml_text.dump(config.plain()), end="")
    inputs = ", ".join(f"{name} {column}" for name, column in parts.views.inputs.acting.items())
    for comment in (
        f"To the policy: {parts.connectors}",
        f"Its inputs: {inputs}",
        f"Back: {parts.action_connectors}",
    ):
        print("#", "".join(filter(str.isprintable, comment)))


@app.command()
def presets() -> None:
    """List the configs that ship with distrl."""
    from distrl.runtime.config import sources

    for name, path in sources.presets().items():
        print(f"{name:<22}{path.read_text().splitlines()[0].removeprefix('# ')}")


def _default_to_one_thread() -> None:
    """On acting's small batches more gain nothing, and on a busy machine they wait for each other."""
    for variable in THREAD_VARIABLES:  # read once, when numpy or torch is first imported
        os.environ.setdefault(variable, "1")


def _leave_cores_to_torch() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool would only compete with torch's


def _run_learner(given: "Given", local_actors: bool, place: "Place | None" = None) -> "Run":
    from distrl.cli.display import live_display
    from distrl.runtime.place import ONLY
    from distrl.runtime.training import Interrupted, run_learner

    place, started = place or ONLY, distrl._IMPORTED_AT
    try:
        with contextlib.nullcontext() if place.rank else live_display() as display:
            return run_learner(
                given, local_actors=local_actors, started=started, display=display, place=place
            )
    except Interrupted as stopped:
        if not place.rank:
            steps = f"{stopped.run.summary['env_steps']:,}"
            log.info("Stopped and saved at step %s in %s. The same command resumes.", steps, stopped.run.dir)
        raise typer.Exit(128 + stopped.signal) from None


def _learn(arguments: list[str], local_actors: bool) -> None:
    _leave_cores_to_torch()
    from distrl.runtime.config.sources import from_command_line
    from distrl.runtime.place import Place

    place = Place.from_environment()
    run = _run_learner(from_command_line(arguments), local_actors, place)
    if place.rank:
        return
    summary = run.summary
    score = (
        "no finished episode"
        if summary["mean_return"] is None
        else f"mean return {summary['mean_return']:.2f}"
    )
    if "eval_score" in summary:
        score = f"score {summary['eval_score']:.2f} at the last evaluation"
    elif "eval_return" in summary:
        score += f" while exploring and {summary['eval_return']:.2f} at the last evaluation"
    print(
        f"Finished {summary['env_steps']:,} steps in {summary['wall_seconds']:.1f} s "
        f"({summary['steps_per_second']:,.0f} per second), {score}. The run is in {run.dir}"
    )


def main() -> None:
    log_to_stderr()
    try:
        app(prog_name="distrl")
    except DistrlError as error:
        log.error("%s", error)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # spares the interpreter a last walk over everything that torch imported
