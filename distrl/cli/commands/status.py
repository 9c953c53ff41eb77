"""`distrl status`: how a run is doing, and what its bottleneck is, from its learner or else its files."""

import contextlib
import json
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from distrl.core.errors import DistrlError, InputError
from distrl.core.printing import percent, printable, significant
from distrl.telemetry.bottleneck import STUCK, Diagnosis, Reading, find_bottleneck, gain

if TYPE_CHECKING:
    from distrl.telemetry.scrape import Endpoint

Status = dict[str, Any]  # as `distrl status --json` prints it

_POLL_SECONDS = 0.2
_PATIENCE = 10  # times `seconds`: how long to wait for slow updates
_PROGRESS = (
    *("env_steps", "target_steps", "updates", "episodes"),
    *("mean_return", "success_rate", "steps_per_second"),
)
_SHOWN = (
    *_PROGRESS,
    *("actors_connected", "actors_wanted", "actors_overdue", "actors_lost", "policy_lag", "max_lag"),
    *("received_steps", "refused_messages", "refused_connections"),
    *("checkpoint_age_seconds", "checkpoint_failures", "learner_rank", "learner_ranks"),
)
_DIGITS = {"mean_return": 4, "steps_per_second": 2}
_STARTING = Diagnosis("starting", "The learner is starting.", "It has no metrics yet.")
_LONGEST_ROW = 1 << 16
_RESUME = "The same command resumes it."
_ENDINGS = (
    Diagnosis("finished", "The run is finished.", ""),
    Diagnosis("interrupted", "The run was interrupted.", "", _RESUME),
    Diagnosis("stopped", "The run's callback stopped it.", "", _RESUME),
    Diagnosis("failed", "The run failed.", "", _RESUME),
)
_KILLED = Diagnosis("killed", "The learner was killed.", "Steps after its last checkpoint are lost.", _RESUME)
_UNREACHABLE = Diagnosis(
    "unreachable",
    "A learner holds this run, but its metrics do not answer here.",
    "It is starting or ending, runs on another host, or has metrics_port=null.",
    "For another host, give its metrics address as HOST:PORT.",
)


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
    from distrl.telemetry.scrape import Endpoint

    if target is None:
        statuses = _live_runs(Path("runs"), seconds)
    elif os.path.isdir(directory := os.path.expanduser(target)):
        statuses = [_of_directory(Path(directory), seconds)]
    else:
        statuses = [_watch(Endpoint.parse(target), seconds)]
    if as_json:
        print(json.dumps({"runs": statuses} if target is None else statuses[0]))
    else:
        print("\n\n".join(map(_describe, statuses)))


def _live_runs(root: Path, seconds: float) -> list[Status]:
    from concurrent.futures import ThreadPoolExecutor

    from distrl.checkpoint.layout import LOCK_FILE, is_claimed

    def attempt(directory: Path) -> Status:
        try:
            return _of_directory(directory, seconds)
        except DistrlError as error:  # one frozen learner must not hide the others
            return _status_of(str(directory), True, {}, _UNREACHABLE._replace(evidence=str(error), advice=""))

    locks = (path for depth in ("", "*/", "*/*/") for path in root.glob(depth + LOCK_FILE))
    directories = sorted(filter(is_claimed, (path.parent for path in locks)))
    with ThreadPoolExecutor(16) as pool:
        if live := [status for status in pool.map(attempt, directories) if status["live"]]:
            return live
    raise InputError(f"No run is live under ./{root}. Give a run_dir, or a learner's metrics as HOST:PORT.")


def _of_directory(directory: Path, seconds: float) -> Status:
    from distrl.checkpoint.layout import URL_FILE, is_claimed
    from distrl.telemetry.scrape import Endpoint, EndpointClosed

    # A killed learner leaves its address behind, and another run may have taken that since.
    if is_claimed(directory) and (url := _tail(directory / URL_FILE).strip()):
        try:
            endpoint = Endpoint.parse(url)
        except InputError:
            raise InputError(f"{directory / URL_FILE} holds no address. Give HOST:PORT instead.") from None
        try:
            return _watch(endpoint, seconds) | {"run": str(directory)}
        except EndpointClosed:
            pass
        except DistrlError:
            if is_claimed(directory):  # else it ended while it was watched
                raise
    return _from_files(directory)


def _from_files(directory: Path) -> Status:
    from distrl.checkpoint.layout import is_claimed, read_summary, require_no_grid
    from distrl.config.sources import holds_checkpoints

    is_live = is_claimed(directory)
    rows = map(_json_object, reversed(_tail(directory / "metrics.jsonl").splitlines()))
    row, summary = next(filter(None, rows), {}), read_summary(directory, float) or {}
    if not (is_live or row or summary or holds_checkpoints(directory)):
        require_no_grid(directory)
        raise InputError(f"{directory} holds no run. Give the run_dir that `distrl train` printed.")
    ending = next((one for one in _ENDINGS if one.name == summary.get("status")), _KILLED)
    latest = row | summary
    values = {name: latest[name] for name in _PROGRESS if isinstance(latest.get(name), int | float)}
    return _status_of(str(directory), is_live, values, _UNREACHABLE if is_live else ending)


def _tail(path: Path) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
            return file.read(_LONGEST_ROW).decode(errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text, parse_int=float))
    except (ValueError, TypeError, RecursionError):
        return {}


def _watch(endpoint: "Endpoint", seconds: float) -> Status:
    first = endpoint.metric_values()
    if "actor_connected" in first:
        raise InputError(f"{endpoint.url} is an actor's. Give the learner's metrics address.")
    if endpoint.is_stuck():
        return _status_of(endpoint.url, True, first, STUCK)
    if "env_steps" not in first:
        return _status_of(endpoint.url, True, first, _STARTING)
    before, after = _two_readings(endpoint, first, seconds)
    elapsed = gain(before, after, "phase_seconds")
    rate = gain(before, after, "env_steps") / elapsed if elapsed > 0 else 0.0
    return _status_of(
        endpoint.url, True, {**after, "steps_per_second": rate}, find_bottleneck(before, after), elapsed
    )


def _two_readings(endpoint: "Endpoint", first: Reading, seconds: float) -> tuple[Reading, Reading]:
    """Time is counted when an update ends, so only readings taken just after one compare fairly."""
    started = before_at = time.monotonic()
    before: Reading | None = None
    last = first
    while not last.get("run_finished") and time.monotonic() - started < _PATIENCE * seconds:
        time.sleep(min(_POLL_SECONDS, seconds))
        previous, last, now = last, endpoint.metric_values(), time.monotonic()
        if gain(previous, last, "phase_seconds") < 0 or "env_steps" not in last:
            first, before = last, None  # another learner has taken the address
        elif last["env_steps"] == previous.get("env_steps"):
            if not last.get("actors_connected") and now - started >= seconds:
                break
        elif before is None:
            before, before_at = last, now
        elif now - before_at >= seconds:
            return before, last
    return first, last


def _status_of(
    run: str, is_live: bool, values: Reading, diagnosis: Diagnosis, seconds: float = 0.0
) -> Status:
    def plain(value: float | None) -> float | None:
        if value is None or not math.isfinite(value):
            return None
        return int(value) if value == int(value) else value

    discarded = {key.partition("/")[2]: one for key, one in values.items() if "discarded_steps/" in key}
    return {
        "run": run,
        "live": is_live,
        "state": diagnosis.name,
        **{name: getattr(diagnosis, name) for name in ("verdict", "evidence", "advice")},
        "watched_seconds": seconds,
        **{name: plain(values.get(name)) for name in _SHOWN},
        "discarded_steps": {reason: plain(steps) for reason, steps in discarded.items()},
    }


def _describe(status: Status) -> str:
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
        "Success": ""
        if status["success_rate"] is None
        else f"{percent(status['success_rate'])} of recent episodes",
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
