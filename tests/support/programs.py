"""Outside programs that tests drive, such as Prometheus and kube-apiserver."""

import os
import shutil
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def program(name):
    """The program's path. Skips the test where it is missing."""
    # Debian keeps `ip` and `tc` in sbin, which only root has on PATH.
    places = [str(_TOOLS), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
    return shutil.which(name, path=os.pathsep.join(places)) or pytest.skip(
        f"needs {name}, which `make tools` installs"
    )
