"""`distrl status`: how a run is doing, and what holds it back."""

import contextlib
import json
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from distrl.core.errors import DistrlError, InputError
from distrl.telemetry.bottleneck import STUCK, Finding, Reading, find_bottleneck, gain
from distrl.telemetry.scrape import Endpoint, NobodyListens

Report = dict[str, Any]

_URL_FILE, _LOCK_FILE = ".metrics_url", ".lock"
_POLL_SECONDS = 0.2
_PATIENCE = 10  # times `seconds`: how long to wait for slow updates
_LONGEST_ROW = 1 << 16
_SHOWN = (
    *("env_steps", "target_steps", "updates", "episodes", "mean_return", "steps_per_second"),
    *("actors_connected", "actors_wanted", "actors_overdue", "actors_lost", "policy_lag", "max_lag"),
    *("received_steps", "refused_messages", "refused_connections"),
    *("checkpoint_age_seconds", "checkpoint_failures", "learner_rank", "learner_ranks"),
)
_STARTING = Finding("starting", "The learner is starting.", "It has no figures yet.")
_RESUME = "The same command resumes it."
_ENDINGS = (
    Finding("finished", "The run is finished.", ""),
    Finding("interrupted", "The run was interrupted.", "", _RESUME),
    Finding("failed", "The run failed.", "", _RESUME),
)
_KILLED = Finding("killed", "The learner was killed.", "Steps after its last checkpoint are lost.", _RESUME)
_UNREACHABLE = Finding(
    "unreachable",
    "A learner holds this run, but its metrics do not answer here.",
    "It is starting or ending, runs on another host, or has metrics_port=null.",
    "For another host, give its metrics address as HOST:PORT.",
)


def show(target: str | None, seconds: float, as_json: bool) -> None:
    if not 0 < seconds <= 3600:
        raise InputError(f"--seconds is {seconds:g}, but should be above 0 and at most 3600.")
    if target is None:
        reports = _live_runs(Path("runs"), seconds)
    elif os.path.isdir(directory := os.path.expanduser(target)):
        reports = [_of_directory(Path(directory), seconds)]
    else:
        reports = [_watch(Endpoint.parse(target), seconds)]
    if as_json:
        print(json.dumps({"runs": reports} if target is None else reports[0]))
    else:
        print("\n\n".join(map(_describe, reports)))


def _live_runs(root: Path, seconds: float) -> list[Report]:
    def attempt(directory: Path) -> Report:
        try:
            return _of_directory(directory, seconds)
        except DistrlError as error:  # one frozen learner must not hide the others
            return _report(str(directory), True, {}, _UNREACHABLE._replace(evidence=str(error), advice=""))

    locks = (path for depth in ("", "*/", "*/*/") for path in root.glob(depth + _LOCK_FILE))
    directories = sorted(filter(_is_claimed, (path.parent for path in locks)))
    with ThreadPoolExecutor(16) as pool:
        if reports := [report for report in pool.map(attempt, directories) if report["live"]]:
            return reports
    raise InputError(f"No run is live under ./{root}. Give a run_dir, or a learner's metrics as HOST:PORT.")


def _of_directory(directory: Path, seconds: float) -> Report:
    # A killed learner leaves its address behind, and another run may have taken that since.
    if _is_claimed(directory) and (url := _tail(directory / _URL_FILE).strip()):
        try:
            endpoint = Endpoint.parse(url)
        except InputError:
            raise InputError(f"{directory / _URL_FILE} holds no address. Give HOST:PORT instead.") from None
        try:
            return _watch(endpoint, seconds) | {"run": str(directory)}
        except NobodyListens:
            pass
        except DistrlError:
            if _is_claimed(directory):  # else it ended while it was watched
                raise
    return _from_files(directory)


def _is_claimed(directory: Path) -> bool:
    """Whether a learner holds the directory's lock. Unlike taking that, this writes nothing."""
    if sys.platform == "win32":
        return os.path.isfile(directory / _URL_FILE)
    import fcntl

    if not os.path.isfile(directory / _LOCK_FILE):
        return False
    try:
        with (directory / _LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # no way to tell
        return os.path.isfile(directory / _URL_FILE)
    return False


def _from_files(directory: Path) -> Report:
    is_live = _is_claimed(directory)
    rows = map(_json_object, reversed(_tail(directory / "metrics.jsonl").splitlines()))
    row, summary = next(filter(None, rows), {}), _json_object(_tail(directory / "summary.json"))
    if not (is_live or row or summary or os.path.exists(directory / "config.yaml")):
        raise InputError(f"{directory} holds no run. Give the run_dir that `distrl train` printed.")
    if is_live:
        finding = _UNREACHABLE
    else:
        finding = next((one for one in _ENDINGS if one.name == summary.get("status")), _KILLED)
    figures = {name: value for name, value in (row | summary).items() if isinstance(value, int | float)}
    kept = ("env_steps", "target_steps", "updates", "episodes", "mean_return", "steps_per_second")
    return _report(
        str(directory), is_live, {name: figures[name] for name in kept if name in figures}, finding
    )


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


def _watch(endpoint: Endpoint, seconds: float) -> Report:
    first = endpoint.figures()
    if "actor_connected" in first:
        raise InputError(f"{endpoint.url} is an actor's. Give the learner's metrics address.")
    if endpoint.is_stuck():
        return _report(endpoint.url, True, first, STUCK)
    if "env_steps" not in first:
        return _report(endpoint.url, True, first, _STARTING)
    before, after = _two_readings(endpoint, first, seconds)
    elapsed = gain(before, after, "phase_seconds")
    rate = gain(before, after, "env_steps") / elapsed if elapsed > 0 else 0.0
    return _report(
        endpoint.url, True, {**after, "steps_per_second": rate}, find_bottleneck(before, after), elapsed
    )


def _two_readings(endpoint: Endpoint, first: Reading, seconds: float) -> tuple[Reading, Reading]:
    """Time is booked when an update ends, so only readings taken just after one compare fairly."""
    started = before_at = time.monotonic()
    before: Reading | None = None
    last = first
    while not last.get("run_finished") and time.monotonic() - started < _PATIENCE * seconds:
        time.sleep(min(_POLL_SECONDS, seconds))
        previous, last, now = last, endpoint.figures(), time.monotonic()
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


def _report(run: str, is_live: bool, figures: Reading, finding: Finding, seconds: float = 0.0) -> Report:
    def plain(value: float | None) -> float | None:
        if value is None or not math.isfinite(value):
            return None
        return int(value) if value == int(value) else value

    discarded = {key.partition("/")[2]: one for key, one in figures.items() if "discarded_steps/" in key}
    return {
        "run": run,
        "live": is_live,
        "state": finding.name,
        **{name: getattr(finding, name) for name in ("verdict", "evidence", "advice")},
        "watched_seconds": seconds,
        **{name: plain(figures.get(name)) for name in _SHOWN},
        "discarded_steps": {reason: plain(steps) for reason, steps in discarded.items()},
    }


def _describe(report: Report) -> str:
    def phrase(*forms: str) -> str:
        """Leaves out the forms whose figures are not known."""
        known, phrases = {name: value for name, value in report.items() if value is not None}, []
        for form in forms:
            with contextlib.suppress(KeyError):
                phrases.append(form.format_map(known))
        return "".join(phrases)

    reasons = [f"{steps:,} {reason}" for reason, steps in report["discarded_steps"].items() if steps]
    lines = {
        "Rank": phrase("{learner_rank} of {learner_ranks}") if (report["learner_ranks"] or 1) > 1 else "",
        "Steps": phrase("{env_steps:,}", " of {target_steps:,}", ", in {updates:,} updates"),
        "Return": phrase("{mean_return:,.5g}, after {episodes:,} episodes"),
        "Rate": phrase("{steps_per_second:,.0f} steps/s"),
        "Actors": phrase(
            *("{actors_connected} connected", ", {actors_wanted} wanted"),
            *(", {actors_overdue} overdue", ", {actors_lost} lost so far"),
        ),
        "Lag": phrase("{policy_lag:.1f} versions", " (at most {max_lag})"),
        "Discarded": report["received_steps"]
        and (", ".join(reasons) or "none") + phrase(" of {received_steps:,} steps received"),
        "Refused": phrase("{refused_messages:,} messages", ", {refused_connections:,} connections"),
        "Unsaved": phrase("{checkpoint_age_seconds:,.0f} s of work", ", {checkpoint_failures} saves failed"),
    }
    text = [
        f"{report['run']} ({'live' if report['live'] else 'not live'})",
        *(f"  {name:<10} {line}" for name, line in lines.items() if line),
        "",
        *filter(None, (report["verdict"], report["evidence"], report["advice"])),
    ]
    return "\n".join("".join(filter(str.isprintable, line)) for line in text)
