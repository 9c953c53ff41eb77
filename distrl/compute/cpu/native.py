"""The cache of natively compiled programs, and the background build that fills it."""

import contextlib
import hashlib
import logging
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from distrl.compute.program import Program
from distrl.core.processes import Child
from distrl.core.processor import cpuinfo_line

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 24 * 3600
_LOWEST_PRIORITY = 19
_RECIPE_FILES = [
    Path(__file__).parent / name
    for name in (
        "builder.py",
        "rewrites.py",
        "product.py",
        "product.hpp",
        "sparse.hpp",
        "../perceptron.py",
        "perceptron_kernel.py",
        "perceptron.hpp",
    )
]


def cache_directory() -> Path:
    if chosen := os.environ.get("DISTRL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distrl")


class NativeBuild:
    """A program's native form. The compiler runs in another process."""

    def __init__(self, program: Program) -> None:
        self.failed = False
        self._source = program.to_json()
        self._threads = torch.get_num_threads()
        recipe = [self._source, self._threads, torch.__version__, _processor()]
        recipe += [path.read_text() for path in _RECIPE_FILES]
        self._package = cache_directory() / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.pt2"
        self._child: Child | None = None
        self._workspace: Path | None = None

    def start(self, niceness: int = _LOWEST_PRIORITY) -> None:
        if self._child or self.failed:
            return
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        if not any(map(shutil.which, compilers)):
            self._give_up("no C++ compiler was found (install g++ or clang++)")
            return
        try:
            self._package.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_workspaces(self._package.parent)
            self._workspace = Path(tempfile.mkdtemp(prefix="building-", dir=self._package.parent))
            source = self._workspace / "program.json"
            source.write_text(self._source)
            with self._package.with_suffix(".log").open("w") as output:
                arguments = [str(source), str(self._package), str(self._threads), str(niceness)]
                self._child = Child("distrl.compute.cpu.builder", arguments, output)
        except OSError as error:
            self._give_up(f"{self._package.parent} cannot be written ({error.strerror}; set DISTRL_CACHE)")

    def finish(self) -> None:
        """Build now, unless the cache has it."""
        if not os.path.exists(self._package):
            self.start(niceness=0)  # the run waits for it, so it must not yield to the whole machine
        if self._child:
            log.info("Compiling the update to native code. This is done once, and takes about half a minute.")
            self._child.wait()

    def result(self) -> Callable[..., Tensor] | None:
        """The compiled program, if it is ready."""
        if self.failed or (self._child and self._child.exit_status() is None):
            return None
        if os.path.exists(self._package):
            return self._load()
        if self._child:
            self._give_up(f"the build failed (see {self._package.with_suffix('.log')})")
        return None

    def cancel(self) -> None:
        if self._child:
            self._child.stop()
        if self._workspace:
            shutil.rmtree(self._workspace, ignore_errors=True)

    def _load(self) -> Callable[..., Tensor] | None:
        try:
            # torch's Python wrapper of this loader imports all of Inductor, which takes seconds.
            loader = torch._C._aoti.AOTIModelPackageLoader(str(self._package), "model", True, 1, -1)
        except (RuntimeError, TypeError, AttributeError):
            self._give_up(f"{self._package} does not load (delete it)")
            return None
        return lambda *tensors: loader.boxed_run(list(tensors))[0]

    def _give_up(self, reason: str) -> None:
        self.failed = True
        log.warning("The update stays in its traced form, which is slower: %s.", reason)


def _remove_abandoned_workspaces(cache: Path) -> None:
    """A learner that is killed in the middle of a build leaves its workspace behind."""
    for workspace in cache.glob("building-*"):
        with contextlib.suppress(OSError):
            if time.time() - workspace.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(workspace)


def _processor() -> str:
    """Kernels use this processor's instructions, and a home directory may be shared among machines."""
    flags = cpuinfo_line("flags", "Features")
    return flags or f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
