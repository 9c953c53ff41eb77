"""Child processes that never outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

from distrl.core.trust import child_environment

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_FIXED_HASHES = {"PYTHONHASHSEED": "0"}  # or the order of a set of texts would differ in each process
_OPEN_FILES = (65_536, 10_240)  # macOS may refuse more than the second, whatever its hard limit says


class Child:
    """`python -m MODULE`, single-threaded, in a process group of its own.

    Its standard input is a pipe that only this process holds open, so the pipe closes however this
    process ends. The module must call `exit_with_parent`. It opens each of the `pipes` with `inherited`.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        output: IO[Any] | int | None = None,
        pipes: Sequence[int] = (),
    ) -> None:
        environment = {
            **_FIXED_HASHES,
            **os.environ,
            **child_environment(),
            **dict.fromkeys(THREAD_VARIABLES, "1"),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        childs_end, self._parent_pipe = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=childs_end,
                stdout=output,
                stderr=output,
                env=environment,
                **_group_options(pipes),
            )
            _kill_group_on_close(childs_end, self._process.pid)
        finally:
            os.close(childs_end)

    def exit_status(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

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
        os.close(self._parent_pipe)


def restart_with_fixed_hashes() -> None:
    """Restart with the hash seed of a `Child`, so that environments behave the same in both."""
    if sys.platform != "win32" and not os.environ.keys() & _FIXED_HASHES:  # Windows cannot replace a process
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _FIXED_HASHES)


def handle_of(pipe: int) -> int:
    """The number by which a `Child` knows one of its pipes."""
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.get_osfhandle(pipe)
    return pipe


def inherited(handle: int) -> int:
    """In a `Child`: the descriptor of that pipe. Its own children do not get it."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, 0)
    os.set_inheritable(handle, False)
    return handle


@contextlib.contextmanager
def piped(data: bytes) -> Iterator[int]:
    """A pipe for a `Child` to read `data` from. A thread fills it, so that the caller never blocks."""

    def fill() -> None:
        with contextlib.suppress(OSError), open(own_end, "wb") as pipe:  # the child may end first
            pipe.write(data)

    childs_end, own_end = os.pipe()
    threading.Thread(target=fill, daemon=True).start()
    try:
        yield childs_end
    finally:
        os.close(childs_end)


def _group_options(pipes: Sequence[int]) -> dict[str, Any]:
    """Popen's options for a group that the terminal's Ctrl-C does not reach, and that gets these pipes."""
    if sys.platform == "win32":
        handles = [handle_of(pipe) for pipe in pipes]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return {
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
        }
    return {"process_group": 0, "pass_fds": pipes}


def _kill_group_on_close(pipe: int, group: int) -> None:
    """Have the kernel do it, which also works on a child that is frozen or stuck holding the GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def exit_with_parent() -> None:
    """In a `Child`: end this process and its group when the parent is gone."""
    parent_pipe = 0
    if sys.platform == "win32":  # there, loading a DLL can hang while a thread reads the standard input
        parent_pipe = os.dup(0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(parent_pipe, 1)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def allow_open_files() -> None:
    """Raise the usual limit of 1024 open files. A learner needs two for each actor, and a launcher three."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for most in _OPEN_FILES:
            wanted = most if hard == resource.RLIM_INFINITY else min(hard, most)
            with contextlib.suppress(ValueError, OSError):
                if 0 <= soft < wanted:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return
