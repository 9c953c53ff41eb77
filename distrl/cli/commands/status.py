"""`distrl status`: how a run is doing, and what its bottleneck is."""

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from distrl.core.errors import InputError
from distrl.core.printing import printable, significant

if TYPE_CHECKING:
    from distrl.telemetry.status import Status

_DIGITS = {"mean_return": 4, "steps_per_second": 2}


def status(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[RUN_DIR | HOST:PORT]", help="[default: the live runs under ./runs]"),
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to watch the run.")] = 2.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how a run is doing, and whether the actors, the learner or the network is the bottleneck."""
    if not 0 < seconds <= 3600:
        raise InputError(f"--seconds is {seconds:g}, but should be above 0 and at most 3600.")
    from distrl.cli.status import live_runs, of_directory
    from distrl.telemetry.scrape import Endpoint
    from distrl.telemetry.status import watch

    if target is None:
        statuses = live_runs(Path("runs"), seconds)
    elif os.path.isdir(directory := os.path.expanduser(target)):
        statuses = [of_directory(Path(directory), seconds)]
    else:
        statuses = [watch(Endpoint.parse(target), seconds)]
    if as_json:
        print(json.dumps({"runs": statuses} if target is None else statuses[0]))
    else:
        print("\n\n".join(map(_describe, statuses)))


def _describe(status: "Status") -> str:
    def phrase(*templates: str) -> str:
        """Leaves out the templates whose values are unknown."""
        known, phrases = {name: value for name, value in status.items() if value is not None}, []
        known |= {name: significant(known[name], digits) for name, digits in _DIGITS.items() if name in known}
        for template in templates:
            with contextlib.suppress(KeyError):
                phrases.append(template.format_map(known))
        return "".join(phrases)

    reasons = [f"{steps:,} {reason}" for reason, steps in status["discarded_steps"].items() if steps]
    lines = {
        "Rank": phrase("{learner_rank} of {learner_ranks}") if (status["learner_ranks"] or 1) > 1 else "",
        "Steps": phrase("{env_steps:,}", " of {target_steps:,}", ", in {updates:,} updates"),
        "Return": phrase("{mean_return}, after {episodes:,} episodes"),
        "Rate": phrase("{steps_per_second} steps/s"),
        "Actors": phrase(
            *("{actors_connected} connected", ", {actors_wanted} wanted"),
            *(", {actors_overdue} overdue", ", {actors_lost} lost so far"),
        ),
        "Lag": phrase("{policy_lag:.1f} versions", " (at most {max_lag})"),
        "Discarded": status["received_steps"]
        and (", ".join(reasons) or "none") + phrase(" of {received_steps:,} steps received"),
        "Refused": phrase("{refused_messages:,} messages", ", {refused_connections:,} connections"),
        "Unsaved": phrase("{checkpoint_age_seconds:,.0f} s of work", ", {checkpoint_failures} saves failed"),
    }
    text = [
        f"{status['run']} ({'live' if status['live'] else 'not live'})",
        *(f"  {name:<10} {line}" for name, line in lines.items() if line),
        "",
        *filter(None, (status["verdict"], status["evidence"], status["advice"])),
    ]
    return "\n".join(map(printable, text))
