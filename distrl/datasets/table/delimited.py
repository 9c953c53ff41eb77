"""CSV and its kin, as programs and spreadsheets write them."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TextIO

import numpy as np

from distrl.core.errors import InputError
from distrl.datasets.table.header import Chunk, Naming, by_field
from distrl.datasets.table.text import MAX_ROW_CHARACTERS, in_chunks, too_long

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t| "
_MOST_TITLE_LINES = 100
_LONGEST_HEADER = 1 << 20
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_VALUE = re.compile(r"[-+\[( ]*[.,]?\d|(true|false)$", re.IGNORECASE)


def csv_chunks(text: TextIO, naming: Naming, share: Callable[[], float], source: str) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # a cell may hold a whole image
    lines = iter(partial(text.readline, MAX_ROW_CHARACTERS), "")
    head: list[str] = []
    for line in lines:
        head.append(line)
        if len(head) > _MOST_TITLE_LINES or sum(map(len, head)) > _LONGEST_HEADER:
            break
    at, separator, header = _find_header(head, naming)
    places = naming.locate(header)
    rows = _rows(chain(head[at + 1 :], lines), at + 1, separator, header, source)
    for numbers, records in in_chunks(rows):
        # Rows differ only in empty cells at their end.
        columns = list(islice(zip(*records, strict=False), len(header)))
        yield Chunk(np.array(numbers), by_field(places, header, columns.__getitem__), share(), separator)


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def _find_header(head: list[str], naming: Naming) -> tuple[int, str, list[str]]:
    """The line's index and the separator that give the most known names, and those names."""
    best, found = (-1, False, False), (0, ",", [""])
    for at, line in enumerate(head):
        for separator in _SEPARATORS:
            names = _split(line[:_LONGEST_HEADER].removeprefix("#"), separator)  # NumPy's savetxt adds it
            rank = (naming.score(names), len(names) > 1 and separator != " ", bool(names))
            if rank > best:
                best, found = rank, (at, separator, names)
    at, separator, header = found
    for above, line in enumerate(head[:at] if best[0] else ()):
        cells = _split(line, separator)
        values = sum(bool(_VALUE.match(cell)) for cell in cells)
        if len(cells) == len(header) and 2 * values > len(cells):
            raise InputError(
                f"row {above + 1} holds data above the header, row {at + 1}. Move the header up."
            )
    return found


def _rows(
    lines: Iterable[str], above: int, separator: str, header: list[str], source: str
) -> Iterator[tuple[int, list[str], int]]:
    """Each step's first line, its cells and its characters. `above` lines of the file come before `lines`."""
    width, following, is_first, held = len(header), above + 1, True, 0

    def counted() -> Iterator[str]:
        nonlocal held
        for line in lines:
            if (held := held + len(line)) >= MAX_ROW_CHARACTERS:
                raise too_long(following)
            yield line

    # Strict, or a stray quote would swallow the rows that follow it.
    reader = csv.reader(counted(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            row, following = following, above + reader.line_num + 1
            characters, held = held, 0
            if is_first or len(cells) != width or not cells[0].isdigit():
                filled = [cell.strip() for cell in cells if cell and not cell.isspace()]
                if not filled or filled[0].startswith("```") or _repeats(cells, header):
                    continue
                is_units = is_first and not any(map(_VALUE.match, filled))
                is_first = False
                if is_units or _TOTAL.fullmatch(filled[0]):
                    kind = "units" if is_units else "totals"
                    log.warning("%s: row %d is left out, as a row of %s.", source, row, kind)
                    continue
                if len(cells) < width and filled[0].startswith("#"):
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise InputError(
                        f"row {row} has {len(cells)} cells, and the header has {width}. Complete the row, or "
                        f"put quotes around each cell that holds {separator!r}."
                    )
            yield row, cells, characters
    except csv.Error as error:
        raise InputError(f"row {following} is not valid CSV: {error}. Check its quotes.") from None


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Files that were joined end to end keep their headers."""
    return cells[0].strip("\ufeff# ") == header[0] and [*map(str.strip, cells[1 : len(header)])] == header[1:]
