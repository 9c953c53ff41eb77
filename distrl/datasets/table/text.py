"""What CSV and JSON share: opening the file as text, and taking its rows in batches."""

import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, TypeVar

from distrl.core.errors import InputError

MAX_ROW_CHARACTERS = 1 << 24
_GZIP = b"\x1f\x8b"
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19]")

Row = TypeVar("Row")


def open_text(file: io.BufferedReader) -> tuple[TextIO, str]:
    """The text, which may be gzipped, and its beginning."""
    stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    # Only ids and unused columns can hold letters of other encodings, and escapes keep such ids apart.
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "backslashreplace")
    head = text.read(1 << 16)
    text.seek(0)
    if _CONTROLS.search(head[:1024]):
        raise InputError(
            "it is not a table. Save the table as CSV, JSON lines or Parquet, and do not zip it."
        )
    if not head.strip():
        raise InputError("it is empty. Give a table with one row for each step.")
    return text, head


def batched(rows: Iterable[tuple[int, Row, int]], characters: int) -> Iterator[tuple[list[int], list[Row]]]:
    """Groups (number, content, length) rows into lists of numbers and contents, of about `characters`."""
    numbers, contents, size = [], [], 0
    for number, content, length in rows:
        numbers.append(number)
        contents.append(content)
        if (size := size + length) > characters:
            yield numbers, contents
            numbers, contents, size = [], [], 0
    if numbers:
        yield numbers, contents


def too_long(row: int) -> InputError:
    return InputError(
        f"row {row} has over {MAX_ROW_CHARACTERS:,} characters. Check its quotes, or use Parquet."
    )
