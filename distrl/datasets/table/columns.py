"""Finds the columns of a table that hold our fields, such as `obs` and `reward`."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from distrl.core.errors import InputError, suggest
from distrl.core.specs import MASK, Array
from distrl.datasets.episodes import and_more

REQUIRED = ("obs", "action", "reward")
ENDS = ("terminated", "truncated", "done")
OPTIONAL = ("episode_id", *ENDS, "step", "next_obs", "action_prob", MASK)
VECTORS = ("obs", "action", "next_obs", MASK)
OTHER = "other"  # stands for the columns that hold no field
SAMPLED_ROWS = 10_000  # of those columns, to see whether one marks the episodes
_MAX_LISTED_NAMES = 40
_NUMBERED = re.compile(r"((?:[\W_]*[0-9]{1,9}(?![0-9]))+)\W*")

Positions = dict[str, list[int]]  # by field, the indices of its columns in the header


@dataclass
class Cells:
    """Some rows of one column."""

    name: str
    rows: Array  # [row] their numbers, as a user would count them
    raw: Any  # [row] an Arrow array from CSV or Parquet, or a list from JSON

    @cached_property
    def values(self) -> list[Any]:
        try:
            return self.raw if isinstance(self.raw, list) else list(self.raw.to_pylist())
        except (ValueError, OverflowError, LookupError):  # such as a date that Python cannot hold
            raise InputError(f"{self.name!r} holds {self.raw.type!s:.60}, but should hold numbers.") from None

    def error(self, index: int, problem: str) -> InputError:
        cell = self.values[index]
        is_blank = cell is None or (isinstance(cell, str) and not cell.strip())
        shown = "empty" if is_blank else reprlib.repr(cell)
        return InputError(f"row {self.rows[index]}: {self.name!r} is {shown}, but {problem}.")


TableBatch = dict[str, list[Cells]]  # some rows of a table, by field


def by_field(
    positions: Positions, header: Sequence[str], rows: Array, column: Callable[[int], Any]
) -> TableBatch:
    """`column` returns the raw cells at an index of the header."""
    return {field: [Cells(header[i], rows, column(i)) for i in found] for field, found in positions.items()}


class ColumnNames:
    """Finds columns whatever their case and punctuation. `columns` maps our names to the user's."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        for field, name in columns.items():
            if field not in REQUIRED + OPTIONAL:
                raise InputError(
                    f"--column {field}={name} should start with one of {', '.join(REQUIRED + OPTIONAL)}, "
                    f"as in --column reward=r.{suggest(field, REQUIRED + OPTIONAL)}"
                )
        self._mapped = columns
        self._names = {
            field: columns.get(field, field).strip()
            for field in REQUIRED + OPTIONAL
            if not (field in OPTIONAL and columns.get(field, "").strip().lower() == "none")
        }

    def is_none(self, field: str) -> bool:
        """Whether the user has said that there is no such column."""
        return field not in self._names

    def score(self, header: Sequence[str]) -> int:
        """How many fields these names seem to hold."""
        stems = {_plain(name).rstrip("0123456789") for name in header}
        wanted = (_plain(name.split(",")[0]) for name in self._names.values())
        return sum(name.rstrip("0123456789") in stems for name in wanted)

    def locate(self, header: Sequence[str]) -> Positions:
        """Includes the `OTHER` columns if the id or a flag is missing, since one of them may hold it."""
        positions = self._locate_fields(header)
        if {"episode_id", "terminated", "truncated"} <= positions.keys() or self.is_none("episode_id"):
            return positions
        counts, used = Counter(header), {index for found in positions.values() for index in found}
        others = [index for index, name in enumerate(header) if index not in used and counts[name] == 1]
        return positions | {OTHER: others}

    def _locate_fields(self, header: Sequence[str]) -> Positions:
        positions = {field: self._find(field, header) for field in self._names}
        named = {index for field in self._mapped for index in positions.get(field, ())}
        has_both_ends = self.is_none("terminated") or (
            positions["terminated"] and (self.is_none("truncated") or positions["truncated"])
        )
        if "done" not in self._mapped and (has_both_ends or named.intersection(positions.get("done", ()))):
            positions.pop("done", None)
        missing = [
            field for field, found in positions.items() if not found and field in (*REQUIRED, *self._mapped)
        ]
        if missing:
            names = ", ".join(repr(name[:40]) for name in header[:_MAX_LISTED_NAMES])
            names += and_more(header, _MAX_LISTED_NAMES)
            raise InputError(
                f"there is no column {', '.join(repr(self._names[field]) for field in missing)}. The header "
                f"has {names}. Name yours with --column {missing[0]}=NAME."
            )
        return {field: found for field, found in positions.items() if found}

    def _find(self, field: str, header: Sequence[str]) -> list[int]:
        name = self._names[field]
        is_list = "," in name and name not in header
        if is_list and field not in (*VECTORS, "episode_id"):
            raise InputError(f"--column {field}={name} names several columns. Name one.")
        positions: list[int] = []
        for part in map(str.strip, name.split(",") if is_list else [name]):
            found = _named(part, header)
            if field in VECTORS and not (found and field in self._mapped):
                numbered = _numbered(field, part, header)
                if found and numbered:
                    raise InputError(
                        f"both {header[found[0]]!r} and {header[numbered[0]]!r} could be the {field}. Name "
                        f"its columns, as in --column {field}={header[found[0]]} or --column {field}=A,B,C."
                    )
                found = found or numbered
            if not found:
                return []
            positions += found
        return positions


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def _named(name: str, header: Sequence[str]) -> list[int]:
    found = [index for index, one in enumerate(header) if one.strip() == name]
    found = found or [index for index, one in enumerate(header) if _plain(one) == _plain(name)]
    if len(found) > 1:
        raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both {name!r}. Rename one.")
    return found


def _numbered(field: str, name: str, header: Sequence[str]) -> list[int]:
    """`obs_0`, `obs_1`, ..., or `obs[0][0]`, `obs[0][1]`, ..., in numeric order."""
    stem = re.compile(r"[\W_]*" + r"[\W_]*".join(map(re.escape, _plain(name))))
    found = []
    for index, one in enumerate(map(str.casefold, header)):
        if (start := stem.match(one)) and (rest := _NUMBERED.fullmatch(one, start.end())):
            found.append(([int(digits) for digits in re.findall("[0-9]+", rest[1])], index))
    found.sort()
    for (before, left), (after, right) in pairwise(found):
        if before == after or (before[:-1] == after[:-1] and after[-1] != before[-1] + 1):
            raise InputError(
                f"the columns of {field} go from {header[left]!r} to {header[right]!r}. Number them one by "
                f"one, or name them in order with --column {field}=A,B,C."
            )
    return [index for _, index in found]
