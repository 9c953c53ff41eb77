"""Sets up a command's process: results on stdout, the log on stderr, and its thread counts."""

import contextlib
import ctypes
import io
import logging
import os
import sys
from collections.abc import Iterator

from distrl.core.processes import THREAD_VARIABLES

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because the live display replaces it.
        with contextlib.suppress(OSError):  # a closed terminal must not end a run
            sys.stderr.write(f"{_PREFIXES.get(record.levelno, '')}{record.getMessage()}\n")
            sys.stderr.flush()


def log_to_stderr() -> None:
    logger = logging.getLogger("distrl")
    logger.addHandler(_LogHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextlib.contextmanager
def utf8_stdout() -> Iterator[None]:
    """Prints UTF-8 in any locale, and ends quietly if the reader has left, as `head` does."""
    if not isinstance(stdout := sys.stdout, io.TextIOWrapper):  # the command was started without one
        yield
        return
    stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a path keeps its own bytes
    try:
        yield
    finally:
        try:
            stdout.flush()
        except BrokenPipeError:  # Python flushes again at exit, and would print the error there
            os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())


@contextlib.contextmanager
def results_only_on_stdout() -> Iterator[None]:
    """Sends to stderr whatever an environment prints inside the block, from Python or from C."""
    _flush_stdout()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        _flush_stdout()
        os.dup2(saved, 1)
        os.close(saved)


def _flush_stdout() -> None:
    sys.stdout.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def default_to_one_thread() -> None:
    """More threads gain nothing on acting's small batches, and on a busy machine they wait for each other."""
    for variable in THREAD_VARIABLES:  # read once, when numpy or torch is first imported
        os.environ.setdefault(variable, "1")


def leave_cores_to_torch() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's pool would only compete with torch's
