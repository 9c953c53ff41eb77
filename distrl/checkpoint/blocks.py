"""An archive's blocks, each a safetensors file that is replaced whole."""

import logging
from collections.abc import Iterator
from pathlib import Path

from distrl.checkpoint.array_file import DAMAGE, read_arrays, write_arrays
from distrl.checkpoint.atomic import remove_obsolete
from distrl.core.errors import InputError
from distrl.core.specs import Arrays

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class BlockFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_warned = False

    def write(self, blocks: dict[int, Arrays]) -> list[int]:
        """As far as they can be written, letting go of each. Returns the numbers of the others."""
        for number in sorted(blocks):
            try:
                self.path.mkdir(exist_ok=True)
                write_arrays(self._file(number), FORMAT_VERSION, blocks[number])
            except OSError as error:
                self._warn_once(self._file(number), error)
                break
            del blocks[number]
        return list(blocks)

    def keep(self, numbers: range) -> None:
        for path in set(self.path.glob("block-*.safetensors")).difference(map(self._file, numbers)):
            remove_obsolete(path)

    def read(self, numbers: range, like: Arrays | None = None) -> Iterator[Arrays]:
        """A run can go on without some of its replay, so a block that is missing or damaged is left out.

        So is one whose arrays are not `like` those of this block, which may have no rows.
        """
        lost = []
        for number in numbers:
            try:
                block = read_arrays(self._file(number), "replay", FORMAT_VERSION)[0]
                if len({len(one) for one in block.values()}) != 1 or (like and _form(block) != _form(like)):
                    raise ValueError("its arrays are not a block's")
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

    def _warn_once(self, path: Path, error: OSError) -> None:
        if not self._has_warned:
            log.warning(
                "Could not write %s (%s). Checkpoints go on, but a resumed run would lack part of its "
                "replay. Free some space, or lower the replay_size.",
                *(path, error.strerror),
            )
        self._has_warned = True

    def _file(self, number: int) -> Path:
        return self.path / f"block-{number:010d}.safetensors"


def _form(block: Arrays) -> dict[str, object]:
    return {name: (array.dtype, array.shape[1:]) for name, array in block.items()}
