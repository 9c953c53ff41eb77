"""An archive's blocks, each a safetensors file that is replaced whole."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from distrl.checkpoint.array_file import DAMAGE, read_arrays, write_arrays
from distrl.checkpoint.atomic import remove_obsolete
from distrl.checkpoint.room import require_room
from distrl.checkpoint.upkeep import Place, Stamp, is_altered, named, stamp, writing_to
from distrl.core.errors import InputError
from distrl.core.specs import Arrays

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAMES = "block-*.safetensors"


class BlockFiles:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._stamps: dict[int, Stamp] = {}  # of the files that were last seen whole
        self._gained_bytes = 0  # written and not yet deleted elsewhere, since the replay was last whole

    def has(self, number: int) -> bool:
        return number in self._stamps

    def write(self, blocks: dict[int, Arrays], spared_bytes: int = 0) -> None:
        """Takes each out of `blocks` once it is written. None grows into the disk's last `spared_bytes`."""
        for number in list(blocks):
            with writing_to(self._file(number)) as path:
                path.parent.mkdir(exist_ok=True)
                stored_bytes = _size(path)
                if (growth := sum(array.nbytes for array in blocks[number].values()) - stored_bytes) > 0:
                    require_room(path.parent, growth + spared_bytes)
                write_arrays(path, FORMAT_VERSION, blocks[number])
            self._stamps[number] = stamp(path)
            self._gained_bytes += _size(path) - stored_bytes
            del blocks[number]

    def keep(self, numbers: range, is_whole: bool) -> None:
        """Until all of `numbers` are written, older blocks stand in, and go only for as much as has come."""
        self._stamps = {number: one for number, one in self._stamps.items() if number in numbers}
        with writing_to(self._place) as directory:
            kept = {directory / _name(number) for number in numbers}
            older = [] if is_whole else _before(directory, numbers.start)
            while older and (size := _size(older[0])) <= self._gained_bytes:
                self._gained_bytes -= size
                del older[0]
            for path in set(directory.glob(_NAMES)).difference(kept, older):
                remove_obsolete(path)
        if is_whole:
            self._gained_bytes = 0

    def altered(self) -> set[int]:
        directory = Path(self._place)
        return {number for number, one in self._stamps.items() if is_altered(directory / _name(number), one)}

    def read(self, numbers: range, like: Arrays | None = None) -> Iterator[Arrays]:
        """A run can go on without some of its replay, so a block that is missing or damaged is left out.

        So is one whose arrays are not `like` those of this block, which may have no rows. Any older blocks
        that a full disk has left come after the others, the newest first.
        """
        lost = []
        for number in numbers:
            try:
                block = _read(named(self._file(number)), like)
                self._stamps[number] = stamp(self._file(number))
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
        for path in reversed(_before(named(self._place), numbers.start)):
            with contextlib.suppress(OSError, *DAMAGE):
                yield _read(path, like)

    def _file(self, number: int) -> Place:
        return self._place / _name(number)


def _name(number: int) -> str:
    return f"block-{number:010d}.safetensors"


def _before(directory: Path, number: int) -> list[Path]:
    return sorted(path for path in directory.glob(_NAMES) if path.name < _name(number))


def _size(path: Path) -> int:
    return (stamp(path) or (0, 0))[0]


def _read(path: Path, like: Arrays | None) -> Arrays:
    block = read_arrays(path, "replay", FORMAT_VERSION)[0]
    if len({len(one) for one in block.values()}) != 1 or (like and _form(block) != _form(like)):
        raise ValueError("its arrays are not a block's")
    return block


def _form(block: Arrays) -> dict[str, object]:
    return {name: (array.dtype, array.shape[1:]) for name, array in block.items()}
