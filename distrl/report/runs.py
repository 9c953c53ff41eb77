"""Finds runs, and reads what they have written so far. It opens no checkpoint and writes nothing."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.checkpoint.layout import CODE_FILE, LOCK_FILE, SUMMARY_FILE, is_claimed, read_summary
from distrl.config import yaml_text
from distrl.config.schema import Config
from distrl.config.sources import Tree, holds_checkpoints
from distrl.core.errors import InputError
from distrl.report.history import MAX_VALUE, History
from distrl.telemetry.logs import ROW_FORMAT, sample_rows

log = logging.getLogger(__name__)

MAX_RUNS = 1000
MAX_DEPTH = 4  # of a run below a directory that is given
MAX_ROWS = 1000  # that are read of each run
_MAX_DIRECTORIES = 100_000
_ADVICE = "Give a run's directory, or one that has runs in it."
# A stored config lacks the keys that were added since. The run behaved as their defaults do.
_DEFAULTS = Config(env="unknown").model_dump(mode="json", exclude={"env"})
_FINAL_STATUSES = ("finished", "interrupted", "stopped", "failed")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    name: str  # its path below the directory that all the runs share
    status: str  # one of _FINAL_STATUSES, running or killed
    config: Tree  # empty if it cannot be read
    summary: dict[str, Any]
    history: History
    notes: list[str]  # on what could not be read

    def final(self, metric: str) -> float | None:
        """The latest value. Where the rows lack the metric, it comes from the summary."""
        # An evaluation in the rows may be of an early policy. That in the summary is of the final one.
        is_stale = metric.startswith("eval_") and self.status in _FINAL_STATUSES
        if not is_stale and (value := self.history.last(metric)) is not None:
            return value
        stated = self.summary.get(metric)
        return stated if isinstance(stated, float) and abs(stated) < MAX_VALUE else None


def read_runs(directories: Iterable[str | os.PathLike[str]]) -> list[StoredRun]:
    """Each directory is a run, or has runs below it."""
    below = {Path(directory): _find(Path(os.path.expanduser(directory))) for directory in directories}
    found = dict.fromkeys(path.resolve() for paths in below.values() for path in paths)
    if len(found) > MAX_RUNS:
        raise InputError(f"There are more than {MAX_RUNS:,} runs, the limit for a report. Give fewer.")
    for directory in (directory for directory, paths in below.items() if not paths):
        problem = "is a file" if os.path.isfile(directory) else f"holds no run within {MAX_DEPTH} levels"
        if not found:
            raise InputError(f"{directory} {problem}. {_ADVICE}")
        log.warning("%s %s, and is left out.", directory, problem)  # a shell pattern matched it
    is_one_drive = len({path.drive for path in found}) == 1
    root = os.path.commonpath([path.parent for path in found]) if is_one_drive else ""
    return [_read(path, str(path.relative_to(root) if root else path)) for path in found]


def _find(directory: Path) -> list[Path]:
    if not os.path.exists(directory):
        raise InputError(f"{directory} does not exist. {_ADVICE}")
    runs: list[Path] = []
    level, seen = [directory], 0
    for depth in range(MAX_DEPTH + 1):
        others: list[Path] = []
        for path in level:
            (runs if _is_run(path) else others).append(path)
        level = [child for path in others for child in _subdirectories(path)] if depth < MAX_DEPTH else []
        if (seen := seen + len(level)) > _MAX_DIRECTORIES:
            raise InputError(
                f"{directory} has over {_MAX_DIRECTORIES:,} directories. Give one nearer to the runs."
            )
    return sorted(runs)


def _subdirectories(path: Path) -> Iterator[Path]:
    try:
        with os.scandir(path) as entries:
            yield from (Path(one) for one in entries if not one.name.startswith(".") and one.is_dir())
    except OSError:
        return


def _is_run(path: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.exists(path / name)

    if has(LOCK_FILE) and not any(_subdirectories(path)):  # it is starting, or failed as it started
        return True
    return has("metrics.jsonl") or (has("config.yaml") and (holds_checkpoints(path) or has(SUMMARY_FILE)))


def _read(path: Path, name: str) -> StoredRun:
    notes: list[str] = []
    is_live = is_claimed(path)
    if (summary := read_summary(path, float)) is None:
        notes.append(f"{SUMMARY_FILE} cannot be read.")
        summary = {}
    status = summary["status"] if summary.get("status") in _FINAL_STATUSES else "killed"
    config, history = _config(path / "config.yaml", notes), _history(path / "metrics.jsonl", notes)
    if config and os.path.isfile(path / CODE_FILE):
        with contextlib.suppress(OSError), (path / CODE_FILE).open("rb") as file:
            config["code"] = f"sha_{file.read(6).decode(errors='replace')}"
    if config and isinstance(changes := summary.get("changes"), list):  # config.yaml has only the last values
        config["changed"] = "; ".join(_describe_change(one) for one in changes if isinstance(one, dict))
    return StoredRun(path, name, "running" if is_live else status, config, summary, history, notes)


def _describe_change(change: dict[str, Any]) -> str:
    return (
        f"{change.get('key')} was {change.get('old')} until step {str(change.get('step')).removesuffix('.0')}"
    )


def _config(path: Path, notes: list[str]) -> Tree:
    try:
        config = yaml_text.read(path, path.name) if os.path.isfile(path) else None
    except InputError as error:
        notes.append(str(error))
        return {}
    if not isinstance(config, dict):
        notes.append(f"{path.name} is missing, or holds no keys.")
        return {}
    lacking = {key: value for key, value in _DEFAULTS.items() if key not in config and "version" in config}
    return {str(key): value for key, value in config.items()} | lacking


def _history(path: Path, notes: list[str]) -> History:
    try:
        rows, unreadable = sample_rows(path, MAX_ROWS) if os.path.isfile(path) else ([], 0)
    except OSError as error:
        notes.append(f"{path.name} cannot be read: {error.strerror}.")
        return History([])
    if any((row.get("format") or 0) > ROW_FORMAT for row in rows):
        notes.append(f"{path.name} is from a newer distrl. Upgrade to read it.")
        return History([])
    history = History(rows)
    if unreadable:
        notes.append(f"Lines of {path.name} that are not rows of metrics were skipped: {unreadable:,}.")
    if not history:
        notes.append("It has no rows of metrics.")
    if history.not_finite:
        notes.append(f"NaN and infinity are left out of {', '.join(history.not_finite[:8])}.")
    return history
