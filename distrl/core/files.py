"""Reads a user's small file whole."""

from pathlib import Path

from distrl.core.errors import InputError


def read_limited(path: Path, max_bytes: int, *, name: str, kind: str, if_unreadable: str = "") -> bytes:
    """Errors call the file `name`, and say that the limit is the one for `kind`, such as "a YAML file"."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. {if_unreadable}".rstrip()) from None
    if len(data) > max_bytes:
        raise InputError(f"{name} is larger than {max_bytes >> 20} MiB, the limit for {kind}.")
    return data
