"""Reads and writes safetensors files that have a format version, a checksum and JSON about their run."""

import json
import re
import stat
import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from distrl.checkpoint.atomic import writing_atomically
from distrl.core.errors import InputError
from distrl.core.specs import Arrays

DAMAGE = (SafetensorError, ValueError, KeyError, TypeError, RecursionError)  # what a damaged file raises
_PLAIN_NUMBERS = re.compile(r"BOOL|[IU](8|16|32|64)|F(16|32|64)")


def write_arrays(path: Path, version: int, arrays: Arrays, run: str = "") -> None:
    """Does not use the library's writers, which copy everything twice under the GIL or hide a full disk."""
    metadata = {"format": str(version), "crc32": _checksum(run, arrays)} | ({"run": run} if run else {})
    header: dict[str, object] = {"__metadata__": metadata}
    ordered, end = sorted(arrays.items(), key=lambda one: -one[1].itemsize), 0  # so that each is aligned
    for name, array in ordered:
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {
            "dtype": dtype,
            "shape": array.shape,
            "data_offsets": (end, end := end + array.nbytes),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with writing_atomically(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.ravel().view(np.uint8).data for _, array in ordered)


def read_arrays(path: Path, kind: str, newest_version: int) -> tuple[Arrays, str, int]:
    """Returns the arrays, the JSON about the run, and the format's version. `kind` is for messages."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    with safe_open(path, "numpy") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if not re.fullmatch(r"[1-9][0-9]{0,5}", metadata.get("format", "")):
            raise ValueError("it has no format version")
        if int(metadata["format"]) > newest_version:
            raise InputError(
                f"{path} has {kind} format {metadata['format']}, and this distrl reads up to "
                f"{newest_version}. Upgrade distrl."
            )
        for name in names:
            if not _PLAIN_NUMBERS.fullmatch(dtype := file.get_slice(name).get_dtype()):
                raise ValueError(f"{name!r} has the type {dtype}")
        arrays = {name: file.get_tensor(name) for name in names}
    run = metadata.get("run", "")
    if _checksum(run, arrays) != metadata.get("crc32"):
        raise ValueError("its checksum is wrong")
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name!r} holds NaN or infinity")
    return arrays, run, int(metadata["format"])


def _checksum(run: str, arrays: Arrays) -> str:
    crc = zlib.crc32(run.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.str}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"
