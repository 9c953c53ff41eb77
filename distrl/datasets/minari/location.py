"""Where a Minari dataset's files are."""

import os
from pathlib import Path

METADATA = "metadata.json"
HDF5_FILE = "main_data.hdf5"


def is_minari(name: str) -> bool:
    return data_directory(name) is not None


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets"))


def data_directory(name: str) -> Path | None:
    """`name` is a dataset's directory, its `data` directory, its HDF5 file, or else a local dataset's id."""
    path = Path(name) if os.path.exists(name) else datasets_root() / name
    if os.path.isfile(path):
        return path.parent if path.name == HDF5_FILE else None
    for directory in (path / "data", path):
        has_arrow = os.path.isfile(directory / METADATA) and os.path.isdir(directory / "0")
        if has_arrow or os.path.isfile(directory / HDF5_FILE):
            return directory
    return None
