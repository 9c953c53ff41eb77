"""One column's cells as numbers. A regular chunk is converted at once, and any other cell by cell."""

import reprlib
from itertools import chain
from typing import Any

import numpy as np

from distrl.core.errors import InputError
from distrl.core.specs import Array
from distrl.datasets.episodes import Keys, key_names
from distrl.datasets.table.header import Cells
from distrl.datasets.table.notation import Ambiguous, Notation, item_value, parse_object, spaced

_EMPTY = ("", "na", "n/a", "null", "none", "<na>")
# Spreadsheets translate TRUE and FALSE.
_YES = ("yes", "y", "t", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_NO = ("no", "n", "f", "falsch", "faux", "falso", "onwaar")
_FLAGS = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)
_NOT_NUMBERS = (ValueError, TypeError, OverflowError, RecursionError)


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _EMPTY)


def is_flag(text: str) -> bool:
    return text.lower() in (*_FLAGS, "true", "false", "0", "1", "0.0", "1.0", "")


def refusal(row: int, name: str, cell: Any, problem: str) -> InputError:
    shown = reprlib.repr(cell.squeeze().tolist() if isinstance(cell, np.ndarray) else cell)
    is_blank = cell is None or (isinstance(cell, str) and not cell.strip())
    return InputError(f"row {row}: {name!r} is {'empty' if is_blank else shown}, but {problem}.")


class NumberColumn:
    """Holds every row to the form of the first: as many values, and the same keys."""

    def __init__(self, name: str, notation: Notation, is_flag: bool, is_scalar: bool) -> None:
        self._name, self._notation, self._is_flag, self._is_scalar = name, notation, is_flag, is_scalar
        self.width = int(is_scalar)
        self.keys: list[Keys] | None = None  # for each value, if the cells are objects

    def convert(self, cells: Cells, rows: Array) -> tuple[Array, Array]:
        """values [row, value] float64, NaN in empty cells; and which cells are empty [row]."""
        try:
            values = self._at_once(cells)
            if values.shape[1] and self.width in (0, values.shape[1]) and not self.keys:
                self.width, self.keys = values.shape[1], []
                return values, np.zeros(len(rows), bool)
        except _NOT_NUMBERS:
            pass
        found = [self._checked(cell, row) for cell, row in zip(cells, rows.tolist(), strict=True)]
        values = np.array([one or [np.nan] * self.width for one in found], np.float64)
        return values, np.array([not one for one in found])

    def _at_once(self, cells: Cells) -> Array:
        first = cells[0]
        if not isinstance(first, str):
            values = np.asarray(cells)
            if values.dtype.kind not in "biuf":
                raise TypeError
            return values.astype(np.float64).reshape(len(cells), -1)
        if first.lstrip().startswith("["):
            joined = "\0".join(cells)  # one pass over all is much faster than one for each
            if joined.count("]\0") != len(cells) - 1 or joined.count("[") != joined.count("]"):
                raise ValueError
            lists = [cell.split() for cell in spaced(joined).split("\0", len(cells) - 1)]
            if len(set(map(len, lists))) > 1:
                raise ValueError
            return np.fromiter(map(float, chain.from_iterable(lists)), np.float64).reshape(len(cells), -1)
        if self._is_flag:
            known = {cell: self._flat(cell, []) for cell in set(cells)}
            return np.array([known[cell] for cell in cells], np.float64)
        if self._notation.mark == ",":
            if "." in "".join(cells):
                raise ValueError
            cells = [cell.replace(",", ".") for cell in cells]
        return np.fromiter(map(float, cells), np.float64, len(cells))[:, None]

    def _checked(self, cell: Any, row: int) -> list[float]:
        if is_empty(cell):
            return []
        keys: list[Keys] = []
        needed = "true or false" if self._is_flag else "a number"
        needed = f"should be {needed}" + ("" if self._is_scalar else ", or a list of such")
        try:
            values = self._flat(cell, keys)
        except Ambiguous as error:
            raise refusal(row, self._name, cell, str(error)) from None
        except _NOT_NUMBERS:
            raise refusal(row, self._name, cell, f"{needed}. Correct it, or remove its episode") from None
        if not values:
            return []
        if self._is_scalar and (len(values) > 1 or keys):
            raise refusal(row, self._name, cell, f"{needed}. Give each step a row of its own")
        if self.keys is None:
            self.width, self.keys = len(values), keys
        if len(values) != self.width:
            problem = f"earlier rows have {self.width} values, not {len(values)}. Give every row as many"
            raise refusal(row, self._name, cell, problem)
        if keys != self.keys:
            problem = (
                f"earlier rows have the keys {reprlib.repr(key_names(self.keys))}. Give every row the same"
            )
            raise refusal(row, self._name, cell, problem)
        return values

    def _flat(self, cell: Any, keys: list[Keys]) -> list[float]:
        """Also appends to `keys` those of each value within an object."""
        if isinstance(cell, dict):
            values = []
            for key in sorted(cell):
                inner: list[Keys] = []
                values += (found := self._flat(cell[key], inner))
                keys += [(key, *rest) for rest in inner or [()] * len(found)]
            return values
        if isinstance(cell, list | tuple | np.ndarray):
            items = [(self._flat(item, own), own) for item in cell for own in [list[Keys]()]]
            if any(own for _, own in items):
                keys += [one for found, own in items for one in own or [()] * len(found)]
            return [value for found, _ in items for value in found]
        if isinstance(cell, bytes):
            raise TypeError
        return self._of_text(cell.strip(), keys) if isinstance(cell, str) else [float(cell)]

    def _of_text(self, text: str, keys: list[Keys]) -> list[float]:
        if self._is_flag and text.lower() in _FLAGS:
            return [_FLAGS[text.lower()]]
        if text.startswith("{"):
            return self._flat(parse_object(text), keys)
        if not text.startswith("["):
            try:
                return [self._notation.number(text)]
            except Ambiguous:
                raise
            except ValueError:
                if self._is_scalar and "," in text and not text.endswith(")"):
                    raise Ambiguous("is not a number with a decimal point. Use one decimal mark") from None
        if not text or text.count("[") != text.count("]") or text.count("(") != text.count(")"):
            raise ValueError
        return [item_value(item) for item in spaced(text).split()]
