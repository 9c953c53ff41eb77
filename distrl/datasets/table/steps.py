"""A table's rows as checked arrays, in the file's order."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import MASK, Array, Arrays
from distrl.datasets.episodes import Keys
from distrl.datasets.requirements import require_within_limits
from distrl.datasets.table.cells import NumberColumn, is_empty, refusal
from distrl.datasets.table.header import ENDS, OTHER, VECTORS, WATCHED_ROWS, Cells, Chunk
from distrl.datasets.table.notation import Notation

_FLAGS = (*ENDS, MASK)
_MAY_BE_EMPTY = ("action_prob", MASK, "step")  # throughout, and then they count as absent
_DTYPES = {"next_obs": "float32", "step": "int64"} | dict.fromkeys(_FLAGS, "bool")
_WATCHED_CHARACTERS = 100  # of a cell in the other columns
_EXACT_BELOW = 2.0**53
_LONG_WHOLE = re.compile(r"(?<![\d.])\d{16,39}(?![\d.eE])")
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,30})([.,]0+)?|\d[.,]\d{1,30}[eE]\+\d\d|\d[eE]\+\d\d")


class Steps:
    """Gathers chunks. An episode is numbered by its first appearance."""

    def __init__(self) -> None:
        self.ids: dict[Any, int] = {}
        self.others: dict[str, list[str]] = {}  # by column, its first cells
        self._notation = Notation()
        self._columns: dict[tuple[str, str], NumberColumn] = {}
        self._parts: dict[str, list[Array]] = {}
        self._first_empty: dict[str, tuple[int, str]] = {}  # by field: the row and the column
        self._count = self._size = 0

    def add(self, chunk: Chunk) -> None:
        if not self._notation.mark:
            self._notation.learn(_texts(chunk), chunk.separator)
        arrays = {"rows": chunk.rows}
        if "episode_id" in chunk.cells:
            arrays["episode"] = self._episodes(chunk)
        for name, cells in chunk.cells.get(OTHER, {}).items() if self._count < WATCHED_ROWS else ():
            listed = cells[:, 0].tolist() if isinstance(cells, np.ndarray) else cells
            texts = self.others.setdefault(name, [""] * self._count)
            texts += ("" if is_empty(cell) else str(cell)[:_WATCHED_CHARACTERS].strip() for cell in listed)
        for field in chunk.cells:
            if field not in ("episode_id", OTHER) and (values := self._values(field, chunk)) is not None:
                arrays[field] = values if field in VECTORS else values[:, 0]
        for field, array in arrays.items():
            self._parts.setdefault(field, []).append(array)
        for field in self._first_empty.keys() & self._parts.keys():
            row, name = self._first_empty[field]
            raise refusal(row, name, None, f"other rows have it. Fill it in, or give --column {field}=none")
        self._count += len(chunk.rows)
        self._size += sum(array.nbytes for array in arrays.values())
        require_within_limits(self._count, self._size)

    def arrays(self) -> Arrays:
        """[row, ...] by field, with `rows`, and `episode` if there are ids."""
        if not self._count:
            raise InputError("it has no steps. Give a table with one row for each step.")
        if parts := self._parts.get("next_obs"):  # its width is not known until a cell is filled
            width = max(part.shape[1] for part in parts)
            parts[:] = [
                p if p.shape[1] == width else np.full((len(p), width), np.nan, p.dtype) for p in parts
            ]
        return {field: np.concatenate(self._parts.pop(field)) for field in list(self._parts)}

    def keys(self) -> dict[str, list[Keys]]:
        """For each value of the fields that hold objects."""
        found: dict[str, list[Keys]] = {"obs": [], "action": []}
        for (field, _), column in self._columns.items():
            if field in found:
                found[field] += column.keys or [()] * column.width
        return {field: keys for field, keys in found.items() if any(keys)}

    def _values(self, field: str, chunk: Chunk) -> Array | None:
        parts = []
        for name, cells in chunk.cells[field].items():
            if (field, name) not in self._columns:
                column = NumberColumn(name, self._notation, field in _FLAGS, field not in VECTORS)
                self._columns[field, name] = column
            values, empty = self._columns[field, name].convert(cells, chunk.rows)
            if empty.any() and field != "next_obs":
                first = int(empty.argmax())
                if field not in _MAY_BE_EMPTY:
                    problem = "every step needs it. Fill it in, or remove its episode"
                    raise refusal(chunk.rows[first], name, cells[first], problem)
                self._first_empty.setdefault(field, (chunk.rows[first], name))
                if empty.all():
                    continue
            is_right, needed = _judge(field, values)
            if (wrong := ~(is_right.all(1) | empty)).any():
                first = int(wrong.argmax())
                problem = f"should be {needed}. Correct it, or remove its episode"
                raise refusal(chunk.rows[first], name, cells[first], problem)
            if field in ("obs", "action"):
                _require_exact(name, cells, values, chunk.rows)
            parts.append(values)
        with np.errstate(over="ignore", invalid="ignore"):  # only in cells that are refused later
            return np.concatenate(parts, 1).astype(_DTYPES.get(field, "float64")) if parts else None

    def _episodes(self, chunk: Chunk) -> Array:
        parts = [_ids(name, cells, chunk.rows) for name, cells in chunk.cells["episode_id"].items()]
        ids = parts[0] if len(parts) == 1 else ["/".join(map(str, one)) for one in zip(*parts, strict=True)]
        for one in dict.fromkeys(ids):
            self.ids.setdefault(one, len(self.ids))
        return np.fromiter(map(self.ids.__getitem__, ids), np.int32, len(ids))


def _require_exact(name: str, cells: Cells, values: Array, rows: Array) -> None:
    """A policy may depend on the last digit of an id, or of a time in nanoseconds."""
    for index in np.flatnonzero((np.abs(values) >= _EXACT_BELOW).any(1)).tolist():
        if any(int(float(digits)) != int(digits) for digits in _LONG_WHOLE.findall(str(cells[index]))):
            problem = "64-bit floats do not hold all its digits. Subtract an offset, or use a larger unit"
            raise refusal(rows[index], name, cells[index], problem)


def _judge(field: str, values: Array) -> tuple[Array, str]:
    """Which values suit the field, and in words what does."""
    if field in _FLAGS:
        return (values == 0) | (values == 1), "true or false (1 or 0)"
    if field == "step":
        return (values >= 0) & (values < 2**53) & (values == np.floor(values)), "a whole number from 0"
    if field == "action_prob":
        return (values > 0) & np.isfinite(values), "a probability above 0, and not its logarithm"
    if field == "next_obs":  # it is judged against the next row
        return np.ones(values.shape, bool), ""
    return np.abs(values) <= np.finfo(np.float32).max, "finite, within float32's range"


def _texts(chunk: Chunk) -> Iterator[str]:
    for field, columns in chunk.cells.items():
        for cells in columns.values():
            if field not in ("episode_id", OTHER) and isinstance(cells[0], str):
                yield from (cell for cell in set(map(str, cells)) if not cell.startswith("["))


def _ids(name: str, cells: Cells, rows: Array) -> list[Any]:
    """`7`, `7.0` and `"7"` are one id, and `007` is another."""
    if isinstance(cells, np.ndarray):
        cells = cells[:, 0].tolist() if cells.shape[1] == 1 else cells.tolist()
    texts = list(map(str, cells))
    known: dict[str, Any] = {}
    for text in dict.fromkeys(texts):
        plain = text.strip()
        if is_empty(plain) or plain.lower() == "nan" or plain.startswith("{"):
            first = texts.index(text)
            problem = "should name the step's episode. Give each step a row of its own, with an id"
            raise refusal(rows[first], name, cells[first], problem)
        number = Decimal(plain.replace(",", ".")) if _WHOLE.fullmatch(plain) else None
        known[text] = int(number) if number is not None and number == int(number) else plain
    return [known[text] for text in texts]
