"""`distrl capacity`."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from distrl.cli.commands.training import run_with_display
from distrl.cli.process import leave_cores_to_torch, results_only_on_stdout
from distrl.core.printing import significant

log = logging.getLogger(__name__)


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
    leave_cores_to_torch()
    from distrl.agent.policy import load_checkpoint
    from distrl.capacity.config import channel_config
    from distrl.capacity.plot import plot_policy, require_plottable
    from distrl.capacity.rate import measure_rate

    given = channel_config(channel, overrides or [])
    if plot:
        require_plottable(plot)
    with results_only_on_stdout():
        run = run_with_display(given, local_actors=True)
        log.info("Measuring the rate of the noise-free policy.")
        stored = load_checkpoint(run.dir, "latest")
        rate = measure_rate(stored)
    if as_json:
        print(json.dumps(dataclasses.asdict(rate) | {"run_dir": str(run.dir)}))
    else:
        print(
            f"Rate {significant(rate.rate_bits, 6)} bits per use (standard error "
            f"{significant(rate.std_error, 2)}), a lower bound on the feedback capacity. "
            f"The run is in {run.dir}"
        )
    if plot:
        plot_policy(stored, rate, plot)
