"""What `distrl status` prints: how a run is doing, and what holds it back."""

import contextlib
import json
import os
from pathlib import Path

from distrl.core.errors import InputError
from distrl.core.printing import printable, significant
from distrl.learner.status import live_runs, of_directory
from distrl.telemetry.scrape import Endpoint
from distrl.telemetry.status import Status, watch

_DIGITS = {"mean_return": 4, "steps_per_second": 2}


def show(target: str | None, seconds: float, as_json: bool) -> None:
    if not 0 < seconds <= 3600:
        raise InputError(f"--seconds is {seconds:g}, but should be above 0 and at most 3600.")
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


def _describe(status: Status) -> str:
    def phrase(*forms: str) -> str:
        """Leaves out the forms whose figures are not known."""
        known, phrases = {name: value for name, value in status.items() if value is not None}, []
        known |= {name: significant(known[name], digits) for name, digits in _DIGITS.items() if name in known}
        for form in forms:
            with contextlib.suppress(KeyError):
                phrases.append(form.format_map(known))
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
