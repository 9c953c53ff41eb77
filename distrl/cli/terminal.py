"""What goes to which stream: results to stdout, everything else to stderr."""

import contextlib
import ctypes
import logging
import os
import sys
from collections.abc import Iterator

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
