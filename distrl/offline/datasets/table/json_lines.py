"""JSON objects, one for each step: a line each, or the items of one array."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, repeat
from typing import Any, TextIO

import numpy as np
from pydantic_core import from_json

from distrl.core.errors import InputError
from distrl.offline.datasets.table.header import OTHER, Chunk, Naming, Places, by_field
from distrl.offline.datasets.table.text import MAX_ROW_CHARACTERS, rows_per_chunk

_BLOCK = 1 << 16
# Space, an array's punctuation, and lines of comments or code fences.
_BETWEEN = re.compile(r"(?:[\s,\[\]\ufeff]+|(?://|#|```)[^\n]*\n)*+")
_LAST_REMARK = re.compile(r"((//|#|```)[^\n]*)?")

Record = dict[str, Any]


def is_json(head: str) -> bool:
    return head.startswith("{", _skip(head, 0))


def json_chunks(text: TextIO, naming: Naming, share: Callable[[], float]) -> Iterator[Chunk]:
    objects = _objects(text)
    header: list[str] = []
    places: Places = {}
    for first in objects:
        rows, records = zip(first, *islice(objects, rows_per_chunk(len(str(first[1])))), strict=True)
        if new := set().union(*records).difference(header):
            header += [key for key in dict.fromkeys(chain.from_iterable(records)) if key in new]
            before, places = places, naming.locate(header)
            late = {header[place] for field in places.keys() - {OTHER} for place in places[field]} & new
            if before and late:
                row = next(row for row, record in zip(rows, records, strict=True) if late & record.keys())
                raise InputError(f"row {row} has {min(late)!r}, which the first rows lack. Give it in all.")
        yield Chunk(np.array(rows), by_field(places, header, _column_of(records, header)), share())


def _column_of(records: tuple[Record, ...], header: list[str]) -> Callable[[int], list[Any]]:
    def column(place: int) -> list[Any]:
        return list(map(dict.get, records, repeat(header[place])))

    return column


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at


def _objects(text: TextIO) -> Iterator[tuple[int, Record]]:
    """Each with its line, or with its number where several share a line."""
    decode = json.JSONDecoder().raw_decode
    held, at, line, row = "", 0, 1, 0
    while True:
        # Most objects fill one line, and pydantic's parser reads those several times faster.
        while held.startswith("\n{", at) and (end := held.find("\n", at + 1)) > 0 and row <= line:
            try:
                record = from_json(held[at:end])
            except ValueError:
                break
            at, line, row = end, line + 1, line + 1
            yield row, record
        start = _skip(held, at)
        line, at = line + held.count("\n", at, start), start
        try:
            record, end = decode(held, start)
        except json.JSONDecodeError as error:
            closing = error.pos
            if held[closing : closing + 1] in ("}", "]") and held[start:closing].rstrip().endswith(","):
                comma = held.rindex(",", start, closing)
                held = f"{held[:comma]} {held[comma + 1 :]}"
                continue
            rest = held[start:]
            if len(rest) < MAX_ROW_CHARACTERS and (more := text.read(max(_BLOCK, len(rest)))):
                held, at = rest + more, 0
                continue
            if _LAST_REMARK.fullmatch(rest):
                return
            raise _invalid(max(line, row + 1), error.msg) from None
        except (ValueError, RecursionError):
            raise _invalid(max(line, row + 1), "a value is too long or too deeply nested") from None
        row = line if line > row else row + 1
        if not isinstance(record, dict):
            raise _invalid(row, f"it starts with {held[start : min(end, start + 40)]}")
        yield row, record
        at = end
        line += held.count("\n", start, end)


def _invalid(row: int, problem: str) -> InputError:
    return InputError(
        f'row {row} is not a JSON object: {problem}. Write each step as {{"episode_id": 0, "obs": ...}} on a '
        "line of its own."
    )
