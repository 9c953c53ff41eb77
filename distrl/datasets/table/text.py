"""A table's bytes as text, and how much of it is held at a time."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, TypeVar

from distrl.core.errors import InputError

MAX_ROW_CHARACTERS = 1 << 24
_CHUNK_CHARACTERS = 1 << 20
_CHUNK_ROWS = 1024
_HEAD_BYTES = 1 << 16
_GZIP = b"\x1f\x8b"
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19]")

Row = TypeVar("Row")


def open_text(file: io.BufferedReader) -> tuple[TextIO, str]:
    """The text, which may be gzipped, and its beginning."""
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    start = stream.read(_HEAD_BYTES)
    stream.seek(0)
    if start.startswith(_SPREADSHEETS):
        raise InputError("it is a spreadsheet or a zip archive. Save the table as CSV, or unpack it.")
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    head = start.decode(encoding, "replace")
    if _CONTROLS.search(head[:1024]):
        raise InputError("it is not a table. Give CSV or JSON lines in UTF-8, or Parquet.")
    if not head.strip():
        raise InputError("it is empty. Give a table with one row for each step.")
    # Only ids and ignored columns can hold letters of another encoding, and escapes keep such ids apart.
    return io.TextIOWrapper(stream, encoding, "backslashreplace"), head


def in_chunks(rows: Iterable[tuple[int, Row, int]]) -> Iterator[tuple[list[int], list[Row]]]:
    """A row is its number, its content and its length in characters. A chunk lists the first two."""
    numbers, contents, size = [], [], 0
    for number, content, characters in rows:
        numbers.append(number)
        contents.append(content)
        if (size := size + characters) > _CHUNK_CHARACTERS or len(numbers) > _CHUNK_ROWS:
            yield numbers, contents
            numbers, contents, size = [], [], 0
    if numbers:
        yield numbers, contents


def too_long(row: int) -> InputError:
    return InputError(
        f"row {row} has over {MAX_ROW_CHARACTERS:,} characters. Check its quotes, or use Parquet."
    )
