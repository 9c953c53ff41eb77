"""Rows of figures, written to files and read back."""

import contextlib
import errno
import functools
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from distrl.telemetry.catalog import Figures

ROW_FORMAT = 1
MAX_ROW_BYTES = 1 << 16
_REOPEN_SECONDS = 30.0


class RowLog(Protocol):
    def write(self, row: Figures) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    """Drops the rows after `resume_step`: they describe work that a crash has lost."""

    def __init__(self, path: Path, resume_step: int) -> None:
        self._file = path.open("a+b", buffering=0)
        kept = 0
        with path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") or _is_after(line, resume_step):
                    break
                kept += len(line)
        self._file.truncate(kept)

    def write(self, row: Figures) -> None:
        line = json.dumps({"format": ROW_FORMAT, **row}).encode() + b"\n"
        if (written := self._file.write(line)) < len(line):
            self._file.truncate(self._file.tell() - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def close(self) -> None:
        self._file.close()


def _is_after(line: bytes, step: int) -> bool:
    try:
        return bool(json.loads(line)["env_steps"] > step)
    except (ValueError, KeyError, TypeError):
        return False


class Sample(NamedTuple):
    rows: list[Figures]
    unreadable: int  # lines that were skipped


def sample_rows(path: Path, most: int) -> Sample:
    """Every row, or `most` from evenly spaced places, the first and last among them.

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
    for place in range(1, count):
        file.seek(size * place // count)
        file.readline(MAX_ROW_BYTES)  # the rest of the line that the place falls in
        yield file.readline(MAX_ROW_BYTES)
    file.seek(max(size - 2 * MAX_ROW_BYTES, 0))
    yield from [line for line in file.read(2 * MAX_ROW_BYTES).splitlines(True) if line.endswith(b"\n")][-1:]


def _read_row(line: bytes) -> Figures | None:
    try:
        row = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict) or not isinstance(row.get("env_steps"), float):
        return None
    return {name: value for name, value in row.items() if isinstance(value, float)}


class TensorBoard:
    def __init__(self, directory: Path, resume_step: int) -> None:
        self._directory = directory
        self._writer: Any = self._open(resume_step + 1)
        self._failed_at = 0.0

    def write(self, row: Figures) -> None:
        """A writer that has met a full disk never recovers, so a later row opens another."""
        if not self._writer and time.monotonic() - self._failed_at < _REOPEN_SECONDS:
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

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):
                writer.close()

    def _open(self, purge_step: int | None) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        _quieten_failed_writers()
        return SummaryWriter(str(self._directory), purge_step=purge_step, flush_secs=10)


@functools.cache
def _quieten_failed_writers() -> None:
    """TensorBoard's thread prints its error as a traceback, and then hands it to the next `write` too."""
    print_uncaught = threading.excepthook

    def on_uncaught(uncaught: threading.ExceptHookArgs) -> None:
        is_writer = type(uncaught.thread).__module__.startswith("tensorboard.")
        if not (is_writer and isinstance(uncaught.exc_value, OSError)):
            print_uncaught(uncaught)

    threading.excepthook = on_uncaught
