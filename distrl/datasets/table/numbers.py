"""Turns a table's cells into numbers: a regular column all at once, and any other cell by cell."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrl.core.specs import Array
from distrl.datasets.episodes import Keys, key_names
from distrl.datasets.table.columns import Cells

_EMPTY = ("", "na", "n/a", "null", "none", "<na>")
_BOOLEANS = {"true": 1.0, "false": 0.0}
# Spreadsheets translate TRUE and FALSE.
_YES = ("yes", "y", "t", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_NO = ("no", "n", "f", "falsch", "faux", "falso", "onwaar")
_FLAGS = _BOOLEANS | dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)
_NOT_NUMBERS = (ValueError, TypeError, OverflowError, RecursionError, NotImplementedError)

_THOUSANDS = r"[1-9]\d{0,2}(?:[%s'\u2019\xa0\u202f\u2009]\d{3})+"
_NUMBER_BY_MARK = {
    mark: re.compile(rf"[-+]?(?:{_THOUSANDS % other}|\d*)(?:\{mark}\d*)?(?:[eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_NOT_DIGITS = {mark: re.compile(rf"[^-+\deE{mark}]") for mark in ".,"}
# Spreadsheets show a negative number as `(1.5)` or `1.5-`. With a space after its comma it is a tuple.
_NEGATIVE = re.compile(r"\((\s*\d[^(),]*+(?:,\d[^(),]*+)*+)\)|(\d.*(?<=\d))-")
_MAX_NUMBER_CHARACTERS = 100  # of a negative number or a percentage
# The typographic minus, and the full-width forms of East Asian keyboards.
_AS_ASCII = {0x2212: "-"} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}

# What Python prints around values: `array([1., 2.], dtype=float32)`, `np.True_`, `tensor([1, 2])`.
_WRAPPERS = re.compile(
    r"dtype=[\w.]+|device='[\w:]+'|\b(?:(?:np|numpy)\.\w+|array|tensor)(?=\()|np\.(True|False)_"
)
_WITHOUT_PUNCTUATION = str.maketrans("[](),", "     ")
_AS_JSON = str.maketrans("'()", '"[]')
# The first group is kept: a text, a bare key, or commas that more follows. The second is a value.
_KEY_OR_VALUE = re.compile(r'("[^"]*+"|[-+.\w]++(?=\s*+:)|,[\s,]*+(?![]}]))|([-+.\w]++)|,[\s,]*+')


class DecimalMarkError(ValueError):
    """Text that would be a number in a file with another decimal mark."""


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _EMPTY)


def is_flag(text: str) -> bool:
    return text.lower() in (*_FLAGS, "0", "1", "0.0", "1.0", "")


def decimal_mark(columns: Iterable[Cells], separator: str) -> str:
    """The point or the comma, or "" if these cells do not show which. `0,5` shows it, and `1,234` may not."""
    usual = "," if separator == ";" else "."
    proven, ambiguous = "", set()
    for cell in (cell for cells in columns for cell in _texts(cells.raw)):
        if cell and ("." in cell or "," in cell):
            digits = cell.strip().strip("()%-\u2212")
            marks = [mark for mark, number in _NUMBER_BY_MARK.items() if number.fullmatch(digits)]
            if marks == [usual]:
                return usual
            if len(marks) == 1:
                proven = marks[0]
            elif marks:
                ambiguous.add("," if "," in cell else ".")
    return proven or min(ambiguous & {usual, "."}, default="")  # the comma, given both


class NumberColumn:
    """Converts one column, batch by batch. Every row must have the values and keys of the first."""

    def __init__(self, is_flag: bool, is_scalar: bool) -> None:
        self._words, self._is_scalar = _FLAGS if is_flag else _BOOLEANS, is_scalar
        self._expected = "true or false" if is_flag else "a number"
        self._expected += "" if is_scalar else ", or a list of such"
        self.keys: list[Keys] = [()] * is_scalar  # [value] its path in the cell's object, or ()

    def convert(self, cells: Cells, mark: str) -> tuple[Array, Array]:
        """Returns values [row, value] float64, with NaN for empty cells, and which cells are empty [row]."""
        try:
            values = _all_at_once(cells.raw, mark).reshape(len(cells.rows), -1)
            keys: list[Keys] = [()] * values.shape[1]
            if keys and self.keys in ([], keys) and not np.isnan(values).any():
                self.keys = keys
                return values, np.zeros(len(values), bool)
        except _NOT_NUMBERS:
            pass
        found, by_text = [], {}
        for index, cell in enumerate(cells.values):
            key = cell if isinstance(cell, str) else index
            if key not in by_text:
                by_text[key] = [] if is_empty(cell) else self._convert_cell(cells, index, mark)
            found.append(by_text[key])
        values = np.array([one or [np.nan] * len(self.keys) for one in found], np.float64)
        return values, np.array([not one for one in found])

    def _convert_cell(self, cells: Cells, index: int, mark: str) -> list[float]:
        keys: list[Keys] = []
        values: list[float] = []
        try:
            for path, found in self._leaves(cells.values[index], (), mark):
                keys += [path] * len(found)
                values += found
        except DecimalMarkError as error:
            raise cells.error(index, str(error)) from None
        except _NOT_NUMBERS:
            raise cells.error(
                index, f"should be {self._expected}. Correct it, or remove its episode"
            ) from None
        self.keys = self.keys or keys
        if not values or keys == self.keys:
            return values
        if self._is_scalar:
            problem = f"should be {self._expected}. Give each step a row of its own"
        elif len(keys) != len(self.keys):
            problem = f"earlier rows have {len(self.keys)} values, not {len(keys)}. Give every row as many"
        else:
            problem = (
                f"earlier rows have the keys {reprlib.repr(key_names(self.keys))}. Give every row the same"
            )
        raise cells.error(index, problem)

    def _leaves(self, cell: Any, path: Keys, mark: str) -> Iterator[tuple[Keys, list[float]]]:
        """The cell's numbers in order, with the keys that lead to them."""
        if isinstance(cell, dict):
            for key in sorted(cell):
                yield from self._leaves(cell[key], (*path, key), mark)
        elif isinstance(cell, list | tuple):
            for item in cell:
                yield from self._leaves(item, path, mark)
        elif isinstance(cell, bytes):
            raise TypeError
        elif not isinstance(cell, str):
            yield path, [float(cell)]
        elif cell.lstrip().startswith("{"):
            yield from self._leaves(_parse_object(cell), path, mark)
        else:
            yield path, self._parse(cell.strip(), mark)

    def _parse(self, text: str, mark: str) -> list[float]:
        if text.startswith("["):
            return _parse_list(text)
        if text.lower() in self._words:
            return [self._words[text.lower()]]
        try:
            return [_parse_number(text, mark)]
        except DecimalMarkError:
            raise
        except ValueError:
            if self._is_scalar and "," in text and not text.endswith(")"):
                raise DecimalMarkError("is not a number with a decimal point. Use one decimal mark") from None
            return _parse_list(text)


def _all_at_once(raw: Any, mark: str) -> Array:
    """The column's numbers. Raises one of `_NOT_NUMBERS` unless its cells are plain and all alike."""
    if isinstance(raw, list):
        if mark == ",":
            raise ValueError
        return np.array(raw, np.float64)
    if _is_text(raw):
        raw = _cast_text(pc.ascii_trim_whitespace(raw), mark)
    while isinstance(raw, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if len(raw.value_lengths().unique()) != 1:
            raise ValueError
        raw = raw.flatten()
    if not isinstance(raw, pa.lib.IntegerArray | pa.lib.FloatingPointArray | pa.BooleanArray):
        raise TypeError
    return np.from_dlpack(raw.cast(pa.float64()))  # `to_numpy` would import pandas, if it is installed


def _cast_text(texts: Any, mark: str) -> Any:
    first = texts[0].as_py() or ""
    if first.lower() in _BOOLEANS:
        return texts.cast(pa.bool_())
    if first.startswith("["):
        is_balanced = pc.equal(pc.count_substring(texts, "["), pc.count_substring(texts, "]"))
        if not pc.all(pc.and_(pc.starts_with(texts, "["), is_balanced)).as_py():
            raise ValueError
        for punctuation in "[],":
            texts = pc.replace_substring(texts, punctuation, " ")
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts)).cast(pa.list_(pa.float64()))
    if mark == ",":
        if pc.any(pc.match_substring(texts, ".")).as_py():  # it marks thousands
            raise ValueError
        texts = pc.replace_substring(texts, ",", ".")
    return texts.cast(pa.float64())


def _is_text(raw: Any) -> bool:
    return isinstance(raw, pa.StringArray | pa.LargeStringArray | pa.StringViewArray)


def _texts(raw: Any) -> Iterable[str | None]:
    """The cells of a column of text, and none of any other column."""
    if isinstance(raw, list):
        return map(str, raw) if isinstance(raw[0], str) else []
    return raw.unique().to_pylist() if _is_text(raw) else []


def _parse_number(text: str, mark: str) -> float:
    text = text.strip().translate(_AS_ASCII)
    if _NUMBER_BY_MARK[mark or "."].fullmatch(text):
        if not mark and "," in text:
            raise DecimalMarkError("its comma may mark decimals or thousands. Write it without a comma")
        return float(_NOT_DIGITS[mark or "."].sub("", text).replace(",", "."))
    if mark == "," and _NUMBER_BY_MARK["."].fullmatch(text):
        raise DecimalMarkError("other numbers have a decimal comma. Use one decimal mark throughout")
    if len(text) <= _MAX_NUMBER_CHARACTERS:
        if negative := _NEGATIVE.fullmatch(text):
            return -_parse_number(negative[1] or negative[2], mark)
        if text.endswith("%"):
            return _parse_number(text[:-1], mark) / 100
    return float(text)


def _parse_list(text: str) -> list[float]:
    """The items of a list, nested or not, as JSON, Python or NumPy prints it."""
    if not text or text.count("[") != text.count("]") or text.count("(") != text.count(")"):
        raise ValueError
    if "(" in text or "np." in text:
        text = _WRAPPERS.sub(r"\1", text)
    if "," not in text:
        text = text.replace(";", " ")
    items = text.translate(_WITHOUT_PUNCTUATION).translate(_AS_ASCII).lower().split()
    return [float(_BOOLEANS.get(item, item)) for item in items]


def _parse_object(text: str) -> object:
    """JSON, or a dict as Python prints it. The latter's numbers stay text, since `3.` is not JSON."""
    if "'" not in text:
        return json.loads(text)
    plain = _WRAPPERS.sub(r"\1", text).translate(_AS_JSON)
    return json.loads(
        _KEY_OR_VALUE.sub(lambda found: f'"[{found[2]}]"' if found[2] else found[1] or "", plain)
    )
