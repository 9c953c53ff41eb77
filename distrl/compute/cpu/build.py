"""The cache that holds the compiled kernels, and the background build that fills it.

The kernels suit every network, so a machine builds them once. This module does not import torch, so that the
build can run while torch loads.
"""

import atexit
import contextlib
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distrl.core.machine import cache_directory, cpuinfo_line
from distrl.core.processes import Child, exit_with_parent

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("kernels")
FLAGS = [
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-w"),
    *("-fPIC", "-fvisibility=hidden"),
    *("--param=ggc-min-heapsize=4096", "--param=ggc-min-expand=30"),  # GCC then frees memory sooner
    *["-march=native"] * (platform.machine().lower() in ("x86_64", "amd64")),
]
_ABANDONED_SECONDS = 24 * 3600
# With two, the build ends before torch has loaded, so its memory does not add to the learner's peak.
_JOBS = 2


class KernelBuild:
    """Makes the file `library`, unless it exists. The compiler runs in a child process: this module."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self._child: Child | None = None
        self._workspace: Path | None = None
        self._failure = ""
        self._has_warned = False

    def start(self) -> None:
        if self._child or self._failure or os.path.exists(self.library):
            return
        if not (compiler := _compiler()):
            self._failure = "no C++ compiler was found (install g++ or clang++)"
            return
        cache = self.library.parent
        try:
            cache.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_workspaces(cache)
            self._workspace = Path(tempfile.mkdtemp(prefix="building-", dir=cache))
            arguments = [str(self._workspace), str(self.library), *compiler, *FLAGS]
            with self.library.with_suffix(".log").open("w") as output:
                self._child = Child(__name__, arguments, output)
        except OSError as error:
            self._failure = f"{cache} cannot be written ({error.strerror}; set DISTRL_CACHE)"

    def is_finished(self, wait: bool = False) -> bool:
        """Whether there is nothing more to wait for, because the library is there or cannot be built."""
        self.start()
        if self._child:
            if wait:
                self._child.wait()
            if self._child.exit_status() is None:
                return False
            self.cancel()
            if not os.path.exists(self.library):
                self._failure = f"the build failed (see {self.library.with_suffix('.log')})"
        return True

    def has_succeeded(self) -> bool:
        """If not, says why, once."""
        if self._failure and not self._has_warned:
            self._has_warned = True
            log.warning("The update stays in its traced form, which is slower: %s.", self._failure)
        return not self._failure

    def report_unloadable(self) -> None:
        self._failure = f"{self.library} does not load (delete it)"
        self.has_succeeded()

    def cancel(self) -> None:
        if self._child:
            self._child.stop()
        if self._workspace:
            shutil.rmtree(self._workspace, ignore_errors=True)
        self._child = self._workspace = None


_builds: dict[Path, KernelBuild] = {}


def kernel_build() -> KernelBuild:
    """The one that all steps of this process share."""
    # Kernels use this processor's instructions, and a home directory may be shared among machines.
    processor = cpuinfo_line("flags", "Features") or platform.node()
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.?pp"))]
    key = hashlib.sha256(repr([platform.machine(), processor, FLAGS, sources]).encode()).hexdigest()[:32]
    library = cache_directory() / f"kernels-{key}.so"
    if library not in _builds:
        _builds[library] = KernelBuild(library)
        atexit.register(_builds[library].cancel)
    return _builds[library]


def _compiler() -> list[str]:
    """`CXX` may hold flags too."""
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["clang++"]]
    return next((command for command in commands if command and shutil.which(command[0])), [])


def _remove_abandoned_workspaces(cache: Path) -> None:
    """A learner that is killed in the middle of a build leaves its workspace behind."""
    for workspace in cache.glob("building-*"):
        with contextlib.suppress(OSError):
            if time.time() - workspace.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(workspace)


def _compile(workspace: Path, library: Path, compiler: list[str]) -> None:
    def make(name: str, *arguments: str) -> str:
        output = str(workspace / name)
        subprocess.run([*compiler, *arguments, "-o", output], stdin=subprocess.DEVNULL, check=True)
        return output

    os.environ["TMPDIR"] = str(workspace)  # which the parent removes
    with ThreadPoolExecutor(_JOBS) as pool:
        objects = pool.map(lambda one: make(f"{one.stem}.o", "-c", str(one)), sorted(SOURCES.glob("*.cpp")))
    os.replace(make(library.name, "-shared", *objects), library)


if __name__ == "__main__":
    exit_with_parent()
    _compile(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
