"""Child processes that never outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, Any

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_OPEN_FILES = 65_536


class Child:
    """`python -m MODULE`, single-threaded, in a process group of its own.

    Its standard input is a pipe that only this process holds open, so the pipe closes however this
    process ends. The module must call `exit_with_parent`.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        output: IO[Any] | int | None = None,
        files: Sequence[int] = (),
    ) -> None:
        environment = {
            **os.environ,
            **dict.fromkeys(THREAD_VARIABLES, "1"),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        childs_end, self._tether = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=childs_end,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=files,
                process_group=None if sys.platform == "win32" else 0,
            )
            _kill_group_on_close(childs_end, self._process.pid)
        finally:
            os.close(childs_end)

    def exit_status(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self) -> None:
        self._process.wait()

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Give the child time to end by itself, then kill it and all that it started."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        os.close(self._tether)


def _kill_group_on_close(pipe: int, group: int) -> None:
    """Have the kernel do it, which also works on a child that is frozen or stuck holding the GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def exit_with_parent() -> None:
    """In a `Child`: end this process and its group when the parent is gone."""

    def watch() -> None:
        os.read(0, 1)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def allow_open_files() -> None:
    """An actor costs its learner two, and its launcher three; the usual limit is 1024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
