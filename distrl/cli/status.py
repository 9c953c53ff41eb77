"""`distrl status`: how a run is doing and what holds it back, from its learner or else from its files."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from distrl.checkpoint.layout import LOCK_FILE, URL_FILE, is_claimed, read_summary, require_no_grid
from distrl.config.sources import holds_checkpoints
from distrl.core.errors import DistrlError, InputError
from distrl.telemetry.bottleneck import Diagnosis
from distrl.telemetry.scrape import Endpoint, EndpointClosed
from distrl.telemetry.status import Status, status_of, watch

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


def live_runs(root: Path, seconds: float) -> list[Status]:
    def attempt(directory: Path) -> Status:
        try:
            return of_directory(directory, seconds)
        except DistrlError as error:  # one frozen learner must not hide the others
            return status_of(str(directory), True, {}, _UNREACHABLE._replace(evidence=str(error), advice=""))

    locks = (path for depth in ("", "*/", "*/*/") for path in root.glob(depth + LOCK_FILE))
    directories = sorted(filter(is_claimed, (path.parent for path in locks)))
    with ThreadPoolExecutor(16) as pool:
        if live := [status for status in pool.map(attempt, directories) if status["live"]]:
            return live
    raise InputError(f"No run is live under ./{root}. Give a run_dir, or a learner's metrics as HOST:PORT.")


def of_directory(directory: Path, seconds: float) -> Status:
    # A killed learner leaves its address behind, and another run may have taken that since.
    if is_claimed(directory) and (url := _tail(directory / URL_FILE).strip()):
        try:
            endpoint = Endpoint.parse(url)
        except InputError:
            raise InputError(f"{directory / URL_FILE} holds no address. Give HOST:PORT instead.") from None
        try:
            return watch(endpoint, seconds) | {"run": str(directory)}
        except EndpointClosed:
            pass
        except DistrlError:
            if is_claimed(directory):  # else it ended while it was watched
                raise
    return _from_files(directory)


def _from_files(directory: Path) -> Status:
    is_live = is_claimed(directory)
    rows = map(_json_object, reversed(_tail(directory / "metrics.jsonl").splitlines()))
    row, summary = next(filter(None, rows), {}), read_summary(directory, float) or {}
    if not (is_live or row or summary or holds_checkpoints(directory)):
        require_no_grid(directory)
        raise InputError(f"{directory} holds no run. Give the run_dir that `distrl train` printed.")
    if is_live:
        finding = _UNREACHABLE
    else:
        finding = next((one for one in _ENDINGS if one.name == summary.get("status")), _KILLED)
    figures = {name: value for name, value in (row | summary).items() if isinstance(value, int | float)}
    kept = ("env_steps", "target_steps", "updates", "episodes", "mean_return", "steps_per_second")
    return status_of(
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
