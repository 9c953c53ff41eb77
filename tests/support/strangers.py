"""Runs and modules as a stranger could make them. Whatever of them is run leaves a file called `ran`."""

import json
import os
import shutil
from pathlib import Path

from distrl.checkpoint.file import read_arrays, write_arrays
from distrl.config import yaml_text
from distrl.config.sources import merged

FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_module(path, source=""):
    """It shows that it was imported."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"open({os.path.abspath('ran')!r}, 'w').close()\n{source}")


def has_run():
    return os.path.exists("ran")


def forged_run(directory="download", **keys):
    """A Pendulum run whose config has these keys, with checksums that are right."""
    shutil.copytree(FIXTURES / "run-format-4-ppo", directory)
    for path in Path(directory, "checkpoints").iterdir():
        arrays, text, version = read_arrays(path, "checkpoint", 99)
        run = json.loads(text)
        run["config"] = merged(run["config"], keys)
        write_arrays(path, version, arrays, json.dumps(run))
    Path(directory, "config.yaml").write_text(yaml_text.dump(run["config"]))
    return directory
