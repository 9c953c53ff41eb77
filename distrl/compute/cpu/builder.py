"""`python -m distrl.compute.cpu.builder SOURCES WORKSPACE LIBRARY COMPILER...`"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distrl.core.processes import exit_with_parent

# With two, the build ends before torch has loaded, so its memory does not add to the learner's peak.
_JOBS = 2


def build(sources: Path, workspace: Path, library: Path, compiler: list[str]) -> None:
    def make(name: str, *arguments: str) -> str:
        output = str(workspace / name)
        subprocess.run([*compiler, *arguments, "-o", output], stdin=subprocess.DEVNULL, check=True)
        return output

    os.environ["TMPDIR"] = str(workspace)  # which the parent removes
    with ThreadPoolExecutor(_JOBS) as pool:
        objects = pool.map(lambda one: make(f"{one.stem}.o", "-c", str(one)), sorted(sources.glob("*.cpp")))
    os.replace(make(library.name, "-shared", *objects), library)


if __name__ == "__main__":
    exit_with_parent()
    build(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
