"""Opens a dataset of any kind by its path or name."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from distrl.core.errors import InputError
from distrl.datasets.episodes import Episodes
from distrl.datasets.minari import is_minari, read_minari
from distrl.datasets.recording import RUN_RECORDING, is_recording, read_recording


def open_dataset(
    name: str, columns: Mapping[str, str], skip_unfinished: bool, advance: Callable[[float], None]
) -> Episodes:
    """`columns` maps our names to the dataset's. `advance` is called with the share that has been read."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path / RUN_RECORDING):
        path /= RUN_RECORDING
    try:
        if path.name != RUN_RECORDING and is_minari(name):
            return read_minari(name, columns, skip_unfinished, advance)
        if not os.path.isfile(path):
            is_dir = os.path.isdir(path)
            found = "a directory that holds no dataset" if is_dir else "not a file or a local dataset"
            raise InputError(
                f"'{name}' is {found}. Name a recording, a run with record=true, a table (CSV, Parquet, JSON "
                "lines) or a Minari dataset that has been downloaded."
            )
        if not is_recording(path):
            from distrl.datasets.table.reader import read_table

            return read_table(path, columns, skip_unfinished, advance)
        if columns:
            raise InputError(f"{path} is a recording, whose columns are known. Leave out --column.")
        return read_recording(path, advance)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise InputError(f"{name} is damaged, or does not fit in memory. Use fewer episodes.") from None
