"""Digests of the data files that a run's arguments name, leaving out files that the environment writes."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from distrl.config.schema import Config
from distrl.core.arguments import as_plain_json, decoded
from distrl.core.entries import split

_MAX_PATHS = 100  # named by the arguments
_MAX_FILES = 1000  # in a directory
_MAX_BYTES = 64 << 20  # read for one path
_SAMPLES = 16  # pieces read of a file that is too large to read whole

_Stamps = dict[Path, tuple[int, int]]  # each file's size, and when it was last written


class DataFiles:
    """Tracks a run's data files. One that changes during the command, such as a log, counts as output."""

    def __init__(self, config: Config, started: float, known: Collection[str] | None) -> None:
        """`started` is when the command began, on the monotonic clock. `known` are a resumed run's paths."""
        now = time.time_ns()
        began = now - (time.monotonic() - started) * 1e9
        self._stamps: dict[str, _Stamps] = {}
        self._digests: dict[str, str] = {}
        for path in _named_paths(config) if known is None else known:
            stamps = _stamps(path)
            self._track(path, stamps, {file for file, (_, at) in stamps.items() if began < at <= now})

    def digests(self) -> dict[str, str]:
        for path in list(self._digests):
            if (stamps := _stamps(path)) != (before := self._stamps[path]):
                del self._digests[path]
                written = {file for file in before | stamps if before.get(file) != stamps.get(file)}
                self._track(path, stamps, written)
        return dict(self._digests)

    def _track(self, path: str, stamps: _Stamps, written: set[Path]) -> None:
        """If some files in a directory were `written`, such as a cache, track the other files one by one."""
        others = sorted(stamps.keys() - written)[:_MAX_PATHS]
        parts = {str(file): {file: stamps[file]} for file in others} if written else {path: stamps}
        for part, own in parts.items():
            if digest := data_digest(part):
                self._stamps[part], self._digests[part] = own, digest


def data_digest(path: str) -> str | None:
    """The digest of a file or a directory, or None if there is nothing to read."""
    stamps, digest = _stamps(path), hashlib.sha256()
    is_large = sum(size for size, _ in stamps.values()) > _MAX_BYTES
    try:
        for file, (size, _) in sorted(stamps.items()):
            digest.update(repr((file.relative_to(Path(os.path.expanduser(path))).as_posix(), size)).encode())
            piece = min(size, _MAX_BYTES // len(stamps) // _SAMPLES) if is_large else size
            with file.open("rb") as opened:
                for number in range(_SAMPLES if piece < size else 1):
                    opened.seek((size - piece) * number // (_SAMPLES - 1))
                    digest.update(opened.read(piece))
    except OSError:
        return None
    return digest.hexdigest() if stamps else None


def _named_paths(config: Config) -> list[str]:
    of_wrappers = [decoded(split(one)[1]) for one in config.wrappers]
    arguments = [config.env_args, config.network.encoder_args, *of_wrappers]
    texts = dict.fromkeys(_texts_in(as_plain_json(arguments)))
    existing = (one for one in texts if os.path.exists(os.path.expanduser(one)))
    return list(itertools.islice(existing, _MAX_PATHS))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and "\0" not in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _stamps(path: str) -> _Stamps:
    """Empty for what is missing or cannot be read, and for a directory that holds too much."""
    with contextlib.suppress(OSError):
        found = list(itertools.islice(_entries(Path(os.path.expanduser(path))), _MAX_FILES + 2))
        if len(found) <= _MAX_FILES + 1:
            stats = {file: file.stat() for file in found if file.is_file()}
            return {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}
    return {}


def _entries(path: Path) -> Iterator[Path]:
    """Yield the path, and everything below it that is not hidden."""
    yield path
    if path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith((".", "__pycache__")):
                yield from _entries(child)
