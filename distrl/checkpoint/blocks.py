"""The replay buffer on disk. It is saved in blocks, so that a checkpoint writes only what changed."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from distrl.checkpoint.atomic import remove_obsolete
from distrl.checkpoint.file import DAMAGE, read_arrays, write_arrays
from distrl.checkpoint.live_directory import FileStamp, RunPath, file_stamp, is_altered, user_path, writing_to
from distrl.core.errors import InputError
from distrl.core.specs import Arrays

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAMES = "block-*.safetensors"


class BlockFiles:
    """One safetensors file for each block of a rank's share. A block's arrays are `[row, ...]`.

    The names tell the number of ranks, so a replay that is divided anew overwrites none of the old files.
    """

    def __init__(self, directory: RunPath, rank: int = 0, ranks: int = 1) -> None:
        self._directory, self._ranks = directory, ranks
        self._prefix = _prefix(rank, ranks)
        self._stamps: dict[int, FileStamp] = {}  # of the files that were last seen whole
        self._gained_bytes = 0  # written minus deleted, since all blocks were last on the disk

    def has(self, number: int) -> bool:
        return number in self._stamps

    def write(self, blocks: dict[int, Arrays], reserved_bytes: int = 0) -> None:
        """Removes each block from `blocks` once it is written. Leaves `reserved_bytes` of the disk free."""
        for number in list(blocks):
            with writing_to(self._file(number)) as path:
                path.parent.mkdir(exist_ok=True)
                stored_bytes = _size(path)
                if (growth := sum(array.nbytes for array in blocks[number].values()) - stored_bytes) > 0:
                    _require_space(path.parent, growth + reserved_bytes)
                write_arrays(path, FORMAT_VERSION, blocks[number])
            self._stamps[number] = file_stamp(path)
            self._gained_bytes += _size(path) - stored_bytes
            del blocks[number]

    def keep(self, numbers: range, is_complete: bool) -> None:
        """Deletes the blocks outside `numbers`.

        Unless all of `numbers` are written (`is_complete`), older blocks stand in for the missing ones, and
        only as many bytes of them are deleted as have been written.
        """
        self._stamps = {number: one for number, one in self._stamps.items() if number in numbers}
        with writing_to(self._directory) as directory:
            kept = {directory / self._name(number) for number in numbers}
            older = [] if is_complete else self._before(directory, numbers.start)
            while older and (size := _size(older[0])) <= self._gained_bytes:
                self._gained_bytes -= size
                del older[0]
            for path in set(directory.glob(self._prefix + _NAMES)).difference(kept, older):
                remove_obsolete(path)
        if is_complete:
            self._gained_bytes = 0

    def remove_other_divisions(self) -> bool:
        """Deletes the blocks that another number of ranks has stored. Returns whether any was deleted."""
        prefixes = {_prefix(rank, self._ranks) for rank in range(self._ranks)}
        with writing_to(self._directory) as directory:
            paths = [*directory.glob(_NAMES), *directory.glob(f"rank-*-of-*-{_NAMES}")]
            others = [path for path in paths if path.name.partition("block-")[0] not in prefixes]
            for path in others:
                remove_obsolete(path)
            return not all(map(os.path.lexists, others))

    def altered(self) -> set[int]:
        directory = Path(self._directory)
        return {
            number for number, one in self._stamps.items() if is_altered(directory / self._name(number), one)
        }

    def read(self, numbers: range, like: Arrays | None = None) -> Iterator[Arrays]:
        """Yields the blocks in `numbers`, and then any older ones that a full disk has left, newest first.

        A run can go on without part of its replay buffer, so this skips a block that is missing or damaged,
        or whose arrays differ in type or row shape from those of `like`.
        """
        lost = []
        for number in numbers:
            try:
                block = _read(user_path(self._file(number)), like)
                self._stamps[number] = file_stamp(self._file(number))
                yield block
            except (FileNotFoundError, *DAMAGE):
                lost.append(self._file(number))
            except OSError as error:
                raise InputError(f"Cannot read {self._file(number)}: {error}.") from None
        if lost:
            log.warning(
                "%d of the replay's %d files are missing or damaged, the first being %s. The run goes on "
                "without their steps.",
                *(len(lost), len(numbers), lost[0]),
            )
        for path in reversed(self._before(user_path(self._directory), numbers.start)):
            with contextlib.suppress(OSError, *DAMAGE):
                yield _read(path, like)

    def _file(self, number: int) -> RunPath:
        return self._directory / self._name(number)

    def _name(self, number: int) -> str:
        return f"{self._prefix}block-{number:010d}.safetensors"

    def _before(self, directory: Path, number: int) -> list[Path]:
        return sorted(
            path for path in directory.glob(self._prefix + _NAMES) if path.name < self._name(number)
        )


def _require_space(directory: Path, size: int) -> None:
    disk = shutil.disk_usage(directory)
    if disk.total and disk.free < size:  # some network disks give no figures
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _prefix(rank: int, ranks: int) -> str:
    return f"rank-{rank}-of-{ranks}-" if ranks > 1 else ""


def _size(path: Path) -> int:
    return (file_stamp(path) or (0, 0))[0]


def _read(path: Path, like: Arrays | None) -> Arrays:
    block = read_arrays(path, "replay", FORMAT_VERSION)[0]
    if len({len(one) for one in block.values()}) != 1 or (like and _row_types(block) != _row_types(like)):
        raise ValueError("its arrays are not a block's")
    return block


def _row_types(block: Arrays) -> dict[str, object]:
    return {name: (array.dtype, array.shape[1:]) for name, array in block.items()}
