"""Reads JSON objects, one for each step: a line each, or the items of one array.

pyarrow's JSON reader does not fit. It refuses an array and a key whose type varies, and it silently rounds
a large whole number in a column that also has fractions.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, TextIO

import numpy as np
from pydantic_core import from_json

from distrl.core.errors import InputError
from distrl.core.printing import printable
from distrl.datasets.table.columns import OTHER, SAMPLED_ROWS, ColumnNames, Positions, TableBatch, by_field
from distrl.datasets.table.text import MAX_ROW_CHARACTERS, batched, too_long

_BATCH_CHARACTERS = 1 << 16
_BLOCK = 1 << 16
# Space, an array's punctuation, and lines of comments or code fences.
_BETWEEN = re.compile(r"(?:[\s,\[\]\ufeff]+|(?://|#|```)[^\n]*\n)*+")
_LAST_COMMENT = re.compile(r"((//|#|```)[^\n]*)?")
# Texts, comments and stray commas are the group, and are kept.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+"?|(?://|#|```).*|[\[{,]\s*+,[\s,]*+)|,(?=\s*+[]}])')
_MAX_MISSING_KEYS = 1 << 25  # in all rows together, since each takes memory as an empty cell

Record = dict[str, Any]


def is_json(head: str) -> bool:
    return head.startswith("{", _skip(head, 0))


def json_batches(text: TextIO, names: ColumnNames) -> Iterator[TableBatch]:
    header: list[str] = []
    positions: Positions = {}
    count = given = 0
    for rows, records in batched(_objects(text), _BATCH_CHARACTERS):
        count, given = count + len(records), given + sum(map(len, records))
        if new := set().union(*records).difference(header):
            header += [key for key in dict.fromkeys(chain.from_iterable(records)) if key in new]
        if min(count, SAMPLED_ROWS) * len(header) > given + _MAX_MISSING_KEYS:
            raise InputError(
                f"up to row {rows[-1]} it has {len(header):,} keys, most of which most rows lack. Put those "
                "that are not read into one object."
            )
        if new:
            before, positions = positions, names.locate(header)
            late = {header[index] for field in positions.keys() - {OTHER} for index in positions[field]} & new
            if before and late:
                row = next(row for row, record in zip(rows, records, strict=True) if late & record.keys())
                raise InputError(f"row {row} has {min(late)!r}, which the first rows lack. Give it in all.")
        yield by_field(positions, header, np.array(rows), partial(_column, records, header))


def _column(records: list[Record], header: list[str], index: int) -> list[Any]:
    return [record.get(header[index]) for record in records]


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at


def _objects(text: TextIO) -> Iterator[tuple[int, Record, int]]:
    """Yields each object's row, the object and its length. Where several share a line, rows count on."""
    decode = json.JSONDecoder().raw_decode
    buffer, at, line, row = "", 0, 1, 0
    while True:
        # Most objects fill one line, and pydantic's parser reads those several times faster.
        while buffer.startswith("\n{", at) and (end := buffer.find("\n", at + 1)) > 0 and row <= line:
            try:
                record = from_json(buffer[at:end])
            except ValueError:
                break
            line = row = line + 1
            yield row, record, end - at
            at = end
        start = _skip(buffer, at)
        line, at = line + buffer.count("\n", at, start), start
        try:
            record, end = decode(buffer, start)
        except json.JSONDecodeError as error:
            rest, is_at_comma = buffer[start:], buffer.startswith((",", "}", "]"), error.pos)
            if is_at_comma and (repaired := _TRAILING_COMMA.sub(r"\1", rest)) != rest:
                buffer, at = repaired, 0
                continue
            is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(buffer) - _BLOCK
            if len(rest) >= MAX_ROW_CHARACTERS and is_cut_off:
                raise too_long(max(line, row + 1)) from None
            if len(rest) < MAX_ROW_CHARACTERS and (more := text.read(max(_BLOCK, len(rest)))):
                buffer, at = rest + more, 0
                continue
            if _LAST_COMMENT.fullmatch(rest):
                return
            raise _invalid(max(line, row + 1), error.msg) from None
        except (ValueError, RecursionError):
            raise _invalid(max(line, row + 1), "a value is too long or too deeply nested") from None
        row = line if line > row else row + 1
        if not isinstance(record, dict):
            raise _invalid(row, f"it starts with {printable(buffer[start : min(end, start + 40)])}")
        yield row, record, end - start
        at = end
        line += buffer.count("\n", start, end)


def _invalid(row: int, problem: str) -> InputError:
    return InputError(
        f'row {row} is not a JSON object: {problem}. Write each step as {{"episode_id": 0, "obs": ...}} on a '
        "line of its own."
    )
