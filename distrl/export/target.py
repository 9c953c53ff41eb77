"""Checks what an export needs, before the slow import of torch's exporter."""

import os
from pathlib import Path

from distrl.checkpoint.atomic import require_writable
from distrl.core.errors import InputError
from distrl.core.imports import require_extra


def checked_path(given: str | os.PathLike[str]) -> Path:
    """Returns the path of the file to write, once it is known that an export can write it."""
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() != ".onnx":  # keeps a typo from replacing another kind of file
        raise InputError(f"The file to write is '{path}', but its name should end in .onnx.")
    require_writable("The file to write", path)
    require_extra("An export", "export", ["onnx", "onnxruntime", "onnxscript"])
    return path
