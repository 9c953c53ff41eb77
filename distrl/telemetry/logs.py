"""Rows of metrics, written to files and read back."""

import contextlib
import functools
import itertools
import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from distrl.telemetry.catalog import MetricValues

ROW_FORMAT = 1
MAX_ROW_BYTES = 1 << 16
_REOPEN_SECONDS = 30.0
_MOST_WAITING_ROWS = 10_000


class JsonLines:
    """Drops the rows after `resume_step`: they describe work that a crash has lost.

    A row that cannot be written waits in memory, and is tried again with each later one.
    """

    def __init__(self, path: os.PathLike[str], resume_step: int) -> None:
        self._path = path
        self._waiting: deque[bytes] = deque(maxlen=_MOST_WAITING_ROWS)
        self.file = self._open()
        kept = end = 0
        with open(path, "rb") as lines:
            for line in lines:  # to the end, since a damaged row may seem to be a late one
                end += len(line)
                if line.endswith(b"\n") and _is_within(line, resume_step):
                    kept = end
        self.file.truncate(kept)

    def write(self, row: MetricValues) -> None:
        self._waiting.append(json.dumps({"format": ROW_FORMAT, **row}).encode() + b"\n")
        self.flush()

    def flush(self) -> None:
        while self._waiting:
            size, left = self.file.seek(0, os.SEEK_END), self._waiting[0]
            try:
                while left:
                    left = left[self.file.write(left) :]
            except OSError:
                self.file.truncate(size)
                raise
            self._waiting.popleft()

    def reopen(self) -> None:
        """Once a copy of the file has been put at its path."""
        old, self.file = self.file, self._open()
        old.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()
        self.file.close()

    def _open(self) -> IO[bytes]:
        return open(self._path, "a+b", buffering=0)


def _is_within(line: bytes, step: int) -> bool:
    try:
        return bool(json.loads(line)["env_steps"] <= step)
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


class Sample(NamedTuple):
    rows: list[MetricValues]
    unreadable: int  # lines that were skipped


def sample_rows(path: Path, most: int) -> Sample:
    """Every row, or `most` from evenly spaced offsets, the first and last among them.

    The time that this takes does not grow with the file. A line that is still being written is left out.
    """
    with path.open("rb") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(MAX_ROW_BYTES), b""), most + 1))
        if len(lines) > most:
            lines = list(dict.fromkeys([lines[0], *_spaced_lines(file, most - 1)]))
    read = [(line, _read_row(line)) for line in lines if line.strip()]
    unreadable = sum(row is None and line.endswith(b"\n") for line, row in read)
    return Sample([row for _, row in read if row is not None], unreadable)


def _spaced_lines(file: IO[bytes], count: int) -> Iterator[bytes]:
    size = file.seek(0, os.SEEK_END)
    for index in range(1, count):
        file.seek(size * index // count)
        file.readline(MAX_ROW_BYTES)  # the rest of the line that the offset falls in
        yield file.readline(MAX_ROW_BYTES)
    file.seek(max(size - 2 * MAX_ROW_BYTES, 0))
    yield from [line for line in file.read(2 * MAX_ROW_BYTES).splitlines(True) if line.endswith(b"\n")][-1:]


def _read_row(line: bytes) -> MetricValues | None:
    try:
        row = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict) or not isinstance(row.get("env_steps"), float):
        return None
    return {name: value for name, value in row.items() if isinstance(value, float)}


class TensorBoard:
    def __init__(self, directory: os.PathLike[str], resume_step: int) -> None:
        self._directory = directory
        self._writer: Any = self._open(resume_step + 1)
        self._failed_at = -math.inf

    def write(self, row: MetricValues) -> None:
        """A writer that has met a full disk never recovers, so a later row opens another."""
        if self._opened_at != os.fspath(self._directory):
            self.close()
        if not self._writer and (time.monotonic() - self._failed_at < _REOPEN_SECONDS or self.is_gone()):
            return
        try:
            self._writer = self._writer or self._open(None)
            for name, value in row.items():
                if value is not None:
                    self._writer.add_scalar(name, value, row["env_steps"])
        except OSError:
            self._failed_at = time.monotonic()
            self.close()
            raise

    def is_gone(self) -> bool:
        return not os.path.isdir(self._directory)

    def rewrite(self, rows: Iterable[MetricValues]) -> None:
        """Begins again, once its directory is gone."""
        self.close()
        self._writer = self._open(None)
        for row in rows:
            self.write({name: value for name, value in row.items() if name != "format"})

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):
                writer.close()

    def _open(self, purge_step: int | None) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        _quieten_failed_writers()
        self._opened_at = os.fspath(self._directory)  # the writer opens its file anew for each event
        return SummaryWriter(self._opened_at, purge_step=purge_step, flush_secs=10)


@functools.cache
def _quieten_failed_writers() -> None:
    """TensorBoard's thread prints its error as a traceback, and then hands it to the next `write` too."""
    print_uncaught = threading.excepthook

    def on_uncaught(uncaught: threading.ExceptHookArgs) -> None:
        is_writer = type(uncaught.thread).__module__.startswith("tensorboard.")
        if not (is_writer and isinstance(uncaught.exc_value, OSError)):
            print_uncaught(uncaught)

    threading.excepthook = on_uncaught
