"""Single arrays out of Minari's files.

Minari's own loader decodes every info, splits long episodes in Arrow, and allocates before sizes are known.
"""

import io
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.datasets.minari.location import HDF5_FILE
from distrl.datasets.requirements import require_plausible, require_within_limits
from distrl.datasets.table.parquet import stored_values

Keys = tuple[str | int, ...]  # the way to a leaf, such as ("observations", "position", 0)
Fetch = Callable[[Keys], Array | None]  # one episode's array [row, ...], or None if it has none

_PER_STEP = ("actions", "rewards", "terminations", "truncations")
_UNCHECKED_BYTES = 1 << 20


def stored_episodes(directory: Path, data_format: str, count: int) -> Iterator[Fetch]:
    if data_format == "hdf5":
        import h5py

        with h5py.File(directory / HDF5_FILE, "r") as file:
            for index in range(count):
                yield partial(_from_hdf5, h5py.h5g.open(file.id, b"episode_%d" % index))
    elif data_format in ("arrow", "parquet"):
        import pyarrow.ipc
        import pyarrow.parquet

        for index in range(count):
            with (directory / str(index) / f"part-0.{data_format}").open("rb") as file:
                if data_format == "arrow":
                    table = pyarrow.ipc.open_file(pyarrow.py_buffer(file.read())).read_all()
                else:
                    stored = pyarrow.parquet.ParquetFile(file)
                    require_plausible(stored_values(stored), os.fstat(file.fileno()).st_size)
                    table = stored.read(use_threads=False)
            table.validate(full=True)  # Arrow follows wrong offsets out of its buffers
            yield partial(_from_arrow, table)
    else:
        raise InputError(f"its format is {data_format!r:.40}. Save it as hdf5, arrow or parquet.")


def decode_images(frames: Array, shape: tuple[int, ...]) -> Array:
    """[row] JPEG files -> [row, *shape] uint8"""
    from PIL import Image

    images = np.empty((len(frames), *shape), np.uint8)
    for row, frame in enumerate(frames):
        with Image.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) as image:
            if image.size != (shape[1], shape[0]):
                raise ValueError(f"an image has the size {image.size}")
            images[row] = np.asarray(image).reshape(shape)
    return images


def _from_hdf5(group: Any, keys: Keys) -> Array | None:
    import h5py

    name = "/".join(key if isinstance(key, str) else f"_index_{key}" for key in keys)
    try:
        stored = h5py.h5d.open(group, name.encode())  # several times faster than `group[name]`
    except KeyError:
        return None
    shape, dtype = stored.shape, stored.dtype
    require_within_limits(0, size := math.prod(shape) * dtype.itemsize)
    if size > _UNCHECKED_BYTES:  # chunks that were never written take no room, and read as zeros
        require_plausible(size, stored.get_storage_size())
    array = np.empty(shape, dtype)
    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def _from_arrow(table: Any, keys: Keys) -> Array | None:
    from pyarrow import types

    if keys[0] not in table.schema.names:
        return None
    values = table.column(keys[0]).combine_chunks()
    for key in map(str, keys[1:]):
        if not types.is_struct(values.type) or values.type.get_field_index(key) < 0:
            return None
        values = values.field(key)
    if keys[0] in _PER_STEP:  # padded to the length of the observations
        values = values[:-1]
    array: Array
    if types.is_fixed_size_list(values.type):
        array = values.flatten().to_numpy(zero_copy_only=False).reshape(len(values), values.type.list_size)
    elif types.is_list(values.type):
        array = np.array(values.to_pylist())
    else:
        array = values.to_numpy(zero_copy_only=False)
    return array
