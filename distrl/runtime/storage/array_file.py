"""A safetensors file with a format version and a checksum, and optionally a text about its run."""

import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from distrl.core.errors import InputError
from distrl.core.specs import Arrays
from distrl.runtime.storage.atomic import write_atomically

DAMAGE = (SafetensorError, ValueError, KeyError, TypeError)  # what reading a damaged file raises


def write_arrays(path: Path, version: int, arrays: Arrays, run: str = "") -> None:
    metadata = {"format": str(version), "crc32": _checksum(run, arrays)} | ({"run": run} if run else {})
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_arrays(path: Path, kind: str, newest_version: int) -> tuple[Arrays, str]:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
        if int(metadata["format"]) > newest_version:
            raise InputError(
                f"{path} has {kind} format {metadata['format']}, and this distrl reads up to "
                f"{newest_version}. Upgrade distrl."
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    run = metadata.get("run", "")
    if _checksum(run, arrays) != metadata["crc32"]:
        raise ValueError("its checksum is wrong")
    return arrays, run


def _checksum(run: str, arrays: Arrays) -> str:
    crc = zlib.crc32(run.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.str}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"
