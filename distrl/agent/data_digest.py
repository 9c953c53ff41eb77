"""Digests of the files that a run's arguments name. Those that the environment writes itself are left out."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from distrl.config.schema import Config
from distrl.core.arguments import loosened

_MOST_PATHS, _MOST_FILES = 100, 1000  # that the arguments name, and in a directory
_MOST_BYTES = 64 << 20  # that are read for one path
_SAMPLES = 16  # of a file that is too large to read whole

_Stamps = dict[Path, tuple[int, int]]  # each file's size, and when it was last written


class DataFiles:
    """A file that changes while the command runs, such as a log, is taken for the environment's output."""

    def __init__(self, config: Config, started: float, known: Collection[str] | None) -> None:
        """`started` is when the command began, on the monotonic clock. `known` are a resumed run's paths."""
        now = time.time_ns()
        began = now - (time.monotonic() - started) * 1e9
        self._stamps: dict[str, _Stamps] = {}
        self._digests: dict[str, str] = {}
        for path in _named_paths(config) if known is None else known:
            stamps = _stamps(path)
            self._follow(path, stamps, {file for file, (_, at) in stamps.items() if began < at <= now})

    def digests(self) -> dict[str, str]:
        for path in list(self._digests):
            if (stamps := _stamps(path)) != (before := self._stamps[path]):
                del self._digests[path]
                written = {file for file in before | stamps if before.get(file) != stamps.get(file)}
                self._follow(path, stamps, written)
        return dict(self._digests)

    def _follow(self, path: str, stamps: _Stamps, written: set[Path]) -> None:
        """A directory that is written to, as with a cache beside the data, is followed file by file."""
        others = sorted(stamps.keys() - written)[:_MOST_PATHS]
        parts = {str(file): {file: stamps[file]} for file in others} if written else {path: stamps}
        for part, own in parts.items():
            if digest := data_digest(part):
                self._stamps[part], self._digests[part] = own, digest


def data_digest(path: str) -> str | None:
    """Of a file or a directory. None if there is nothing to read."""
    stamps, digest = _stamps(path), hashlib.sha256()
    is_large = sum(size for size, _ in stamps.values()) > _MOST_BYTES
    try:
        for file, (size, _) in sorted(stamps.items()):
            digest.update(repr((file.relative_to(Path(os.path.expanduser(path))).as_posix(), size)).encode())
            piece = min(size, _MOST_BYTES // len(stamps) // _SAMPLES) if is_large else size
            with file.open("rb") as opened:
                for number in range(_SAMPLES if piece < size else 1):
                    opened.seek((size - piece) * number // (_SAMPLES - 1))
                    digest.update(opened.read(piece))
    except OSError:
        return None
    return digest.hexdigest() if stamps else None


def _named_paths(config: Config) -> list[str]:
    texts = dict.fromkeys(_texts_in(loosened([config.env_args, config.network.encoder_args])))
    return list(
        itertools.islice((one for one in texts if os.path.exists(os.path.expanduser(one))), _MOST_PATHS)
    )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and "\0" not in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _stamps(path: str) -> _Stamps:
    """Empty for what is missing or cannot be read, and for a directory that holds too much."""
    with contextlib.suppress(OSError):
        found = list(itertools.islice(_entries(Path(os.path.expanduser(path))), _MOST_FILES + 2))
        if len(found) <= _MOST_FILES + 1:
            stats = {file: file.stat() for file in found if file.is_file()}
            return {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
    return {}


def _entries(path: Path) -> Iterator[Path]:
    """Itself, and all below it that is not hidden."""
    yield path
    if path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith((".", "__pycache__")):
                yield from _entries(child)
