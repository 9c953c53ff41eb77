"""A learner's status, from watching its metrics for a while."""

import math
import time
from typing import Any

from distrl.core.errors import InputError
from distrl.telemetry.bottleneck import STUCK, Diagnosis, Reading, find_bottleneck, gain
from distrl.telemetry.scrape import Endpoint

Status = dict[str, Any]  # as `distrl status --json` prints it

_POLL_SECONDS = 0.2
_PATIENCE = 10  # times `seconds`: how long to wait for slow updates
_SHOWN = (
    *("env_steps", "target_steps", "updates", "episodes", "mean_return", "steps_per_second"),
    *("actors_connected", "actors_wanted", "actors_overdue", "actors_lost", "policy_lag", "max_lag"),
    *("received_steps", "refused_messages", "refused_connections"),
    *("checkpoint_age_seconds", "checkpoint_failures", "learner_rank", "learner_ranks"),
)
_STARTING = Diagnosis("starting", "The learner is starting.", "It has no figures yet.")


def watch(endpoint: Endpoint, seconds: float) -> Status:
    first = endpoint.figures()
    if "actor_connected" in first:
        raise InputError(f"{endpoint.url} is an actor's. Give the learner's metrics address.")
    if endpoint.is_stuck():
        return status_of(endpoint.url, True, first, STUCK)
    if "env_steps" not in first:
        return status_of(endpoint.url, True, first, _STARTING)
    before, after = _two_readings(endpoint, first, seconds)
    elapsed = gain(before, after, "phase_seconds")
    rate = gain(before, after, "env_steps") / elapsed if elapsed > 0 else 0.0
    return status_of(
        endpoint.url, True, {**after, "steps_per_second": rate}, find_bottleneck(before, after), elapsed
    )


def _two_readings(endpoint: Endpoint, first: Reading, seconds: float) -> tuple[Reading, Reading]:
    """Time is counted when an update ends, so only readings taken just after one compare fairly."""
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


def status_of(run: str, is_live: bool, figures: Reading, finding: Diagnosis, seconds: float = 0.0) -> Status:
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
