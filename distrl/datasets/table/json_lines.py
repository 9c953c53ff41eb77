"""JSON objects, one for each step: a line each, or the items of one array."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any, TextIO

import numpy as np
from pydantic_core import from_json

from distrl.core.errors import InputError
from distrl.core.printing import printable
from distrl.datasets.table.header import OTHER, WATCHED_ROWS, Chunk, Naming, Places, by_field
from distrl.datasets.table.text import MAX_ROW_CHARACTERS, in_chunks, too_long

_BLOCK = 1 << 16
# Space, an array's punctuation, and lines of comments or code fences.
_BETWEEN = re.compile(r"(?:[\s,\[\]\ufeff]+|(?://|#|```)[^\n]*\n)*+")
_LAST_REMARK = re.compile(r"((//|#|```)[^\n]*)?")
# Texts, comments and stray commas are the group, and are kept.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+"?|(?://|#|```).*|[\[{,]\s*+,[\s,]*+)|,(?=\s*+[]}])')
_MOST_GAPS = 1 << 25  # keys that rows lack, each of which takes memory as an empty cell

Record = dict[str, Any]


def is_json(head: str) -> bool:
    return head.startswith("{", _skip(head, 0))


def json_chunks(text: TextIO, naming: Naming, share: Callable[[], float]) -> Iterator[Chunk]:
    header: list[str] = []
    places: Places = {}
    count = given = 0
    for rows, records in in_chunks(_objects(text)):
        count, given = count + len(records), given + sum(map(len, records))
        if new := set().union(*records).difference(header):
            header += [key for key in dict.fromkeys(chain.from_iterable(records)) if key in new]
        if min(count, WATCHED_ROWS) * len(header) > given + _MOST_GAPS:
            raise InputError(
                f"up to row {rows[-1]} it has {len(header):,} keys, most of which most rows lack. Put those "
                "that are not read into one object."
            )
        if new:
            before, places = places, naming.locate(header)
            late = {header[place] for field in places.keys() - {OTHER} for place in places[field]} & new
            if before and late:
                row = next(row for row, record in zip(rows, records, strict=True) if late & record.keys())
                raise InputError(f"row {row} has {min(late)!r}, which the first rows lack. Give it in all.")
        yield Chunk(np.array(rows), by_field(places, header, _column_of(records, header)), share())


def _column_of(records: list[Record], header: list[str]) -> Callable[[int], list[Any]]:
    def column(place: int) -> list[Any]:
        return list(map(dict.get, records, repeat(header[place])))

    return column


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at


def _objects(text: TextIO) -> Iterator[tuple[int, Record, int]]:
    """Each with its line, or with its number where several share a line, and with its characters."""
    decode = json.JSONDecoder().raw_decode
    held, at, line, row = "", 0, 1, 0
    while True:
        # Most objects fill one line, and pydantic's parser reads those several times faster.
        while held.startswith("\n{", at) and (end := held.find("\n", at + 1)) > 0 and row <= line:
            try:
                record = from_json(held[at:end])
            except ValueError:
                break
            line = row = line + 1
            yield row, record, end - at
            at = end
        start = _skip(held, at)
        line, at = line + held.count("\n", at, start), start
        try:
            record, end = decode(held, start)
        except json.JSONDecodeError as error:
            rest, is_at_comma = held[start:], held.startswith((",", "}", "]"), error.pos)
            if is_at_comma and (mended := _TRAILING_COMMA.sub(r"\1", rest)) != rest:
                held, at = mended, 0
                continue
            is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(held) - _BLOCK
            if len(rest) >= MAX_ROW_CHARACTERS and is_cut_off:
                raise too_long(max(line, row + 1)) from None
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
            raise _invalid(row, f"it starts with {printable(held[start : min(end, start + 40)])}")
        yield row, record, end - start
        at = end
        line += held.count("\n", start, end)


def _invalid(row: int, problem: str) -> InputError:
    return InputError(
        f'row {row} is not a JSON object: {problem}. Write each step as {{"episode_id": 0, "obs": ...}} on a '
        "line of its own."
    )
