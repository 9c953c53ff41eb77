"""Reads CSV as programs and spreadsheets write it: finds the header and the steps, which pyarrow parses."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from distrl.core.errors import InputError
from distrl.datasets.table.columns import ColumnNames, TableBatch, by_field
from distrl.datasets.table.text import MAX_ROW_CHARACTERS, batched, too_long

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t| "
_MAX_TITLE_LINES = 100
_MAX_HEADER_CHARACTERS = 1 << 20
_BATCH_CHARACTERS = 1 << 20
_AROUND_HEADER = "\ufeff# \n"  # NumPy's savetxt writes the header as a comment
_VALUE = re.compile(r"[-+\[( ]*[.,]?\d|(true|false)$", re.IGNORECASE)

Lines = Iterator[tuple[int, str]]  # each with its number


class CsvReader:
    """Finds the header when it is made: the line and the separator that give the most known names."""

    def __init__(self, text: TextIO, names: ColumnNames, source: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))  # a cell may hold a whole image
        lines = iter(partial(text.readline, MAX_ROW_CHARACTERS), "")
        head: list[str] = []
        for line in lines:
            head.append(line)
            if len(head) > _MAX_TITLE_LINES or sum(map(len, head)) > _MAX_HEADER_CHARACTERS:
                break
        at, self.separator, self._header = _find_header(head, names)
        self._header_line = head[at].strip(_AROUND_HEADER)
        self._lines: Lines = enumerate(chain(head[at + 1 :], lines), at + 2)
        self._positions, self._source = names.locate(self._header), source

    def __iter__(self) -> Iterator[TableBatch]:
        for numbers, rows in batched(self._steps(), _BATCH_CHARACTERS):
            columns = [column.combine_chunks() for column in self._parse(numbers, rows).columns]
            yield by_field(self._positions, self._header, np.array(numbers), columns.__getitem__)

    def _steps(self) -> Iterator[tuple[int, str, int]]:
        """Yields the number, the text and the length of each row that holds a step."""
        separator, is_first = re.escape(self.separator), True
        blank = re.compile(rf'[\s"{separator}]*+($|```)')
        total = re.compile(rf'[\s"{separator}]*+(grand )?(totals?|sum):?[ "]*({separator}|$)', re.IGNORECASE)
        closed_quotes = re.compile(rf'[^"]*+("[^"]*+"(?=[{separator}"]| *$| +{separator})[^"]*+)*+')
        for number, line in self._lines:
            if len(line) >= MAX_ROW_CHARACTERS:
                raise too_long(number)
            may_be_other = is_first or not line[0].isdigit()
            if may_be_other and (blank.match(line) or self._is_comment_or_header(line)):
                continue
            if '"' in line and not closed_quotes.fullmatch(line):
                line = self._whole_row(number, line)
            if is_first and not any(map(_VALUE.match, _split(line, self.separator))):
                log.warning("%s: row %d is left out, as a row of units.", self._source, number)
            elif may_be_other and total.match(line):
                log.warning("%s: row %d is left out, as a row of totals.", self._source, number)
            else:
                yield number, self._trimmed(line), len(line)
            is_first = False

    def _is_comment_or_header(self, line: str) -> bool:
        """A full row that starts with `#` is a step. Files that were joined end to end keep their headers."""
        is_comment = (
            line.lstrip(' \t"').startswith("#") and line.count(self.separator) < len(self._header) - 1
        )
        return is_comment or line.strip(_AROUND_HEADER) == self._header_line

    def _whole_row(self, number: int, first: str) -> str:
        """Follows unusual quotes, strictly: pyarrow would read all after a stray one as one cell."""
        row = io.StringIO()

        def lines() -> Iterator[str]:
            for line in chain([first], (line for _, line in self._lines)):
                row.write(line)
                if row.tell() >= MAX_ROW_CHARACTERS:
                    raise too_long(number)
                yield line

        try:
            next(csv.reader(lines(), delimiter=self.separator, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InputError(f"row {number} is not valid CSV: {error}. Check its quotes.") from None
        return row.getvalue()

    def _trimmed(self, line: str) -> str:
        """Without the spaces that align columns, and without empty cells beyond the header's."""
        row = " ".join(line.split()) if self.separator == " " else line.strip(" \n")
        if row.endswith(self.separator):
            return row.removesuffix(self.separator * (len(_split(row, self.separator)) - len(self._header)))
        return row

    def _parse(self, numbers: list[int], rows: list[str]) -> Any:
        """An Arrow table of text, with the header's columns."""
        separator, names = self.separator, list(map(str, range(len(self._header))))
        text = "\n".join(rows) + "\n"
        data = re.sub(f'{re.escape(separator)} +"', f'{separator}"', text).encode()
        invalid: list[Any] = []

        def note(row: Any) -> str:
            invalid.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=note),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        if len(table) + len(invalid) != len(rows):
            raise InputError(f"rows {numbers[0]} to {numbers[-1]} are not valid CSV. Check their quotes.")
        if invalid:
            raise InputError(
                f"row {numbers[invalid[0].number - 1]} has {invalid[0].actual_columns} cells, and the header "
                f"has {len(names)}. Complete the row, or put quotes around each cell that holds "
                f"{separator!r}."
            )
        return table


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(head: list[str], names: ColumnNames) -> tuple[int, str, list[str]]:
    """The header's index among the first lines, the separator, and the names of the columns."""
    best, found = (-1, False, False), (0, ",", [""])
    for at, line in enumerate(head):
        for separator in _SEPARATORS:
            cells = _split(line[:_MAX_HEADER_CHARACTERS].removeprefix("#"), separator)
            while cells and not cells[-1]:
                cells.pop()
            rank = (names.score(cells), len(cells) > 1 and separator != " ", bool(cells))
            if rank > best:
                best, found = rank, (at, separator, cells)
    at, separator, header = found
    for above, line in enumerate(head[:at] if best[0] else ()):
        cells = _split(line.rstrip(f"{separator} \n"), separator)
        if len(cells) == len(header) and 2 * sum(bool(_VALUE.match(cell)) for cell in cells) > len(cells):
            raise InputError(
                f"row {above + 1} holds data above the header, row {at + 1}. Move the header up."
            )
    return found
