"""Outside programs that tests drive, such as Prometheus and kube-apiserver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import PATIENCE

ROOT = Path(__file__).parents[2]
_TOOLS = ROOT / ".tools" / "bin"


def program(name):
    """The program's path. Skips the test where it is missing."""
    # Debian keeps `ip` and `tc` in sbin, which only root has on PATH.
    places = [str(_TOOLS), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
    return shutil.which(name, path=os.pathsep.join(places)) or pytest.skip(
        f"needs {name}, which `make tools` installs"
    )


def make(*arguments, status=0, **variables):
    """What the project's Makefile prints. It uses the tests' own environment, and installs nothing."""
    as_installed = f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.base"
    command = [program("make"), "-sC", ROOT, *as_installed, *arguments]
    environment = os.environ | {"MAKEFLAGS": ""} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr
