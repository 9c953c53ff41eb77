"""Runs a command, and watches its wall time and the memory of all its processes."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import psutil

DISTRL = (sys.executable, "-m", "distrl")
_SAMPLE_SECONDS = 0.5  # reading PSS walks a process's page tables, so it is not done often
_MOST_SAMPLING_SHARE = 0.02  # of a core, which matters when there are many processes


@dataclass(frozen=True)
class Outcome:
    stdout: str
    seconds: float
    mib: list[float]  # the memory of all its processes, sampled while it ran

    @property
    def peak_mib(self) -> float:
        return max(self.mib)


def run(
    command: Sequence[str], enough: Callable[[], bool] = lambda: False, env: Mapping[str, str] | None = None
) -> Outcome:
    """Sends SIGTERM once `enough` is true."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, mib, stopped = time.perf_counter(), [], False
        sample_at = started
        with subprocess.Popen(command, stdout=stdout, stderr=stderr, env=env) as process:
            while process.poll() is None:
                if time.perf_counter() >= sample_at:
                    busy = time.process_time()
                    mib.append(_proportional_memory(process.pid) / 2**20)
                    sample_at = time.perf_counter() + (time.process_time() - busy) / _MOST_SAMPLING_SHARE
                if not stopped and enough():
                    stopped = True
                    process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode and not stopped:
            sys.exit(f"{' '.join(command)} failed:\n{stderr.read()}")
        return Outcome(stdout.read(), seconds, mib)


def _proportional_memory(pid: int) -> int:
    try:
        root = psutil.Process(pid)
        return sum(map(_own_share, (root, *root.children(recursive=True))))
    except psutil.Error:
        return 0


def _own_share(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):  # a compiler's processes come and go
        memory = process.memory_full_info()
        return getattr(memory, "pss", memory.uss)
    return 0
